"""The one door to the API server: client, watch, retry and events."""
