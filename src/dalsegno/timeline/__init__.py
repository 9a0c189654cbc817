"""A run's events as a timeline: its tasks, and under each its attempts, waits, fallbacks and reviews.

Text that a guardrail has not passed is hidden: see `display`. The command and the dashboard only draw this.
"""
