"""Workflows: plain functions whose steps are journaled.

Each step is a task, which the engine runs as it runs an ensemble's. This package decides which task a step
is, and when its result goes back to the function:

    flow -> steps -> replay -> engine.task
                       |-- history     which recorded step is this?
                       |-- sequencer   is it this result's turn, and may a side effect start?
                       `-- branches    which asyncio task asked?
"""
