"""Measures devledger against the targets in docs/reference/performance.md. Run it with `make bench`."""
