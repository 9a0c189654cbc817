"""Thin layers that join dalsegno to other libraries. Each needs its extra, and none is loaded unasked."""
