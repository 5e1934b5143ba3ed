"""Keeps holds and changes in a database, and serves them through the API server."""
