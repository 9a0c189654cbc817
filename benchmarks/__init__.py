"""dalsegno beside its peers. `make bench` runs it, and docs/benchmarks.md gives the method."""
