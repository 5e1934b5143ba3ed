"""The status of each DeviceCordon, the Events of its holders, and its drain."""
