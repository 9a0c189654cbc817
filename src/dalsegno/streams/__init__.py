"""A run as a reader follows it: text as it arrives, and what the run is doing."""

from dalsegno.streams.events import StreamEvent

__all__ = ["StreamEvent"]
