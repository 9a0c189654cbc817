"""Record what a tool changes in its run's context or deps, since a replay does not run the tool.

An edit has a place, a digest of the value before, and the value after. A replay makes it only where it finds
the value before, and skips it where it has been made. All else is a `Loss`, which stops or degrades the run.
"""
