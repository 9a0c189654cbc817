"""Time, threads and tasks: what every floor above waits with."""
