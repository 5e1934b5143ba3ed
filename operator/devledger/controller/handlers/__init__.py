"""The DeviceHandlers of devledger's namespace: their reactions, and their status."""
