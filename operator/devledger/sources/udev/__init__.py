"""The `udev` source: `source` selects device nodes by their properties, which `database` reads from udev's records."""
