"""The size limits. docs/reference/limits.md says what happens when each is exceeded."""

# Devices and pins.
DEVICES_PER_NODE = 1024
REPLICAS_PER_DEVICE = 10_000
# The kubelet reads a plugin's list as one gRPC message of at most 4 MiB.
KUBELET_IDS_PER_RESOURCE = 40_000
GLOB_MATCHES = 1024
ID_LENGTH = 253
EXCLUSION_LABELS = 64
"""How many different pins may have labels on Nodes at once. Otherwise any tenant could fill every Node with labels."""
PIN_LENGTH = 16_384
SELECTOR_LENGTH = 1024
SELECTOR_TERMS = 16
PRICES = 1000
DEVICES_PER_CLAIM = 32

# Files that the command line reads.
SPEC_FILE_BYTES = 4 * 2**20
DUMP_FILE_BYTES = 256 * 2**20
SPEC_FILE_VALUES = 200_000
DUMP_FILE_VALUES = 20_000_000  # The densest real dump of the maximum size has half as many values.
FILE_DEPTH = 100
ALIAS_BYTES = 16 * 2**20
GDP_SETTINGS = 1000

# How much an inventory, a history and the agent keep.
OPAQUE_IDS_LISTED = 64
ENDED_ASSIGNMENTS = 200
# A plugin that counts memory gives one container thousands of IDs, and an inventory may have 1.5 MiB.
IDS_SHOWN_PER_ASSIGNMENT = 128
IDS_SHOWN_PER_NODE = 2000
CHANGES = 20
UNHANDLED_CHANGES = 2500
TRANSIENT_CHANGES = 10
UNHANDLED_TRANSIENT_CHANGES = 500
PROBLEMS = 50
ERRORS_PER_HOLD = 16
ERRORS_SHOWN_PER_NODE = 1000
HEALTH_CHANGES_PER_HOLD = 8
DISTURBANCES_PER_HOLD = 8
UNHELD_USES = 64
HISTORY_HOLDS = 500
HISTORY_CHANGES = 200
HISTORY_CORDON_EVENTS = 100
HISTORY_OUTAGES = 100
UNRECORDED_HOLDS = 5000
