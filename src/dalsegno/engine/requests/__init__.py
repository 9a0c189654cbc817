"""What each model was sent.

Most of a request follows from a run's events. The rest is in the `sent` field of the event that ends an
attempt: `notes` writes it for the engine's agents and `external` for other frameworks'. `rebuild` reads it.
"""
