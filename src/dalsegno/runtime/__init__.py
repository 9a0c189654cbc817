"""The clock, threads and tasks that the other packages wait with."""
