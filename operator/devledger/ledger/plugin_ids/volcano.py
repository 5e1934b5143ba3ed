"""The names that Volcano's vGPU plugin uses. Its placeholders and its annotation's format are HAMi's: see `hami.py`."""

RESOURCE = "volcano.sh/vgpu-number"
ANNOTATION = "volcano.sh/vgpu-ids-new"

QUANTITY_RESOURCES = ("volcano.sh/vgpu-cores", "volcano.sh/vgpu-memory")
"""Resources whose IDs stand for no device. Each ID only counts one percent of a GPU, or one mebibyte."""
