"""The kopf operator: thin handlers over pure functions that say what should be."""
