"""The journal: a run is an append-only list of facts, and its state is a fold over them."""
