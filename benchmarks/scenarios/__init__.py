"""One file for each scenario. Each has a `measure` that returns its figures."""
