"""A run as a file that can be committed, for `dalsegno.testing.replay`.

It holds the run's journal, redacted and without what differs from run to run, and what each model was sent.
"""
