"""The status of each DeviceProfile."""
