"""What `make generate` runs."""
