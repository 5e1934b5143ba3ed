"""Builds the image `sandbox/busybox`, which is also every pod's pause image, with no registry and no builder."""

import hashlib
import io
import platform
import subprocess
import tarfile
from pathlib import Path

import orjson

IMAGE = "sandbox/busybox"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def _add_entry(archive: tarfile.TarFile, name: str, content: bytes = b"", **fields: object) -> None:
    """Adds a file to the archive. `fields` are attributes of TarInfo, which can make it a folder or a link."""
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    entry.mode = 0o755
    for field, value in fields.items():
        setattr(entry, field, value)
    archive.addfile(entry, io.BytesIO(content))


def _build_layer(busybox: Path) -> bytes:
    """Returns the image's only layer, which holds busybox and a link for each of its commands."""
    applets = subprocess.run([busybox, "--list"], check=True, capture_output=True, text=True).stdout.split()
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        _add_entry(archive, "bin", type=tarfile.DIRTYPE)
        _add_entry(archive, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
        _add_entry(archive, "bin/busybox", busybox.read_bytes())
        for applet in sorted(set(applets) - {"busybox"}):
            _add_entry(archive, f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
    return layer.getvalue()


def write_image(busybox: Path, path: Path) -> None:
    """Writes the image in the format of `docker save`, which containerd can import."""
    layer = _build_layer(busybox)
    config = {
        "architecture": _ARCHITECTURES.get(platform.machine(), platform.machine()),
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "inf"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [f"{IMAGE}:latest"], "Layers": ["layer.tar"]}]
    with tarfile.open(path, "w") as archive:
        _add_entry(archive, "config.json", orjson.dumps(config))
        _add_entry(archive, "manifest.json", orjson.dumps(manifest))
        _add_entry(archive, "layer.tar", layer)
