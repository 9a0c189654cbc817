"""Workflows: plain functions whose steps are journaled.

Each step is a task, which the engine runs as it runs an ensemble's. This package decides which task a step
is, and when its result goes back to the function:

    flow -> steps -> step_run -> engine.task
                        |-- step_lookup, history   which recorded step is this?
                        |-- replay, sequencer      is it this result's turn, and may a side effect start?
                        |-- cancels, setbacks      what if the function cancels it, or goes on past its error?
                        `-- branches               which asyncio task asked?
"""
