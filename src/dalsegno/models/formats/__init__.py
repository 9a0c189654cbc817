"""The wire formats. Each writes a request, reads a reply and joins a stream, and opens no connection."""
