"""The folders that ship beside the code: crds, manifests and examples."""

from pathlib import Path
from typing import Literal


def find_bundled_folder(name: Literal["crds", "manifests", "examples"]) -> Path:
    """Finds a bundled folder: inside the package in an installed wheel, or at the root of a checkout."""
    package = Path(__file__).resolve().parent.parent
    in_wheel = package / "_bundled" / name
    return in_wheel if in_wheel.is_dir() else package.parent.parent / name
