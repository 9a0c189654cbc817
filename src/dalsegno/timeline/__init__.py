"""A run's events as a timeline: its tasks, and under each its attempts, waits, fallbacks and reviews.

Models' replies, handlers' results and reviewers' edits are left out, since a guardrail may have blocked them.
What passed the guardrails is the task's output. The command and the dashboard only draw this.
"""
