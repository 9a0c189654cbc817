"""Record what a tool changes in its run's context or deps, since a replay does not run the tool.

A `Snapshot` is taken before a call. What differs after it is recorded as edits, each to one object, and a
replay makes them in place. An edit that it can't make is a `Loss`, which stops or degrades the run.
"""
