"""Run a program on a journal.

The engine keeps no state of its own between steps: it looks at the journal's state, does the next thing,
and records it. So a first run, a resume and the return from a review all take the same path:

    runner -> program -> task -> agent -> model_calls
                                       -> requested_calls -> tool_calls
"""
