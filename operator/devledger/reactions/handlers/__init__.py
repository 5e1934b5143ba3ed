"""Users' own reactions: each action of a DeviceHandler is one, with its own queue and its own place in the changes."""
