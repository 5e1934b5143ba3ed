"""What both long-running processes need: settings, logs, probes and a clean end."""
