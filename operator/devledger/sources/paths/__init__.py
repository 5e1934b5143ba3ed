"""The `paths` source, which selects device files by globs.

`source` expands the globs and pairs their matches. `describe` turns files into a device, and `mixes` warns of pairs
whose files belong to different hardware.
"""
