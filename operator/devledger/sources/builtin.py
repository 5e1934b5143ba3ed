"""The table of all sources. A new source is added here."""

from devledger.sources.drm.source import Drm
from devledger.sources.nvidia.source import Nvidia
from devledger.sources.paths.source import Paths
from devledger.sources.pci.source import Pci
from devledger.sources.source import Source
from devledger.sources.udev.source import Udev
from devledger.sources.usb.source import Usb


def create_sources() -> tuple[Source, ...]:
    """Creates the sources, in the order in which an inventory lists them."""
    return (
        Paths(),
        Usb(),
        Nvidia(),
        Pci(),
        Drm(),
        Udev(),
    )
