"""Measures devledger against the targets in docs/performance.md. Run it with `make bench`."""
