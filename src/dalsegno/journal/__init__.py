"""The journal: a run is an append-only list of events, and its state is a fold over them."""
