"""Renders the kustomize base, its overlay for pins, and the archive from the Helm chart."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from devledger.api.names import DEFAULT_NAMESPACE
from devledger.sandbox import programs

ROOT = Path(__file__).resolve().parent.parent
CHART = Path("manifests/chart")
# Exact, since another version may lay the same objects out differently.
HELM = "kubernetes-helm==4.2.0"


def program(package: str, name: str) -> Path:
    """A program from conda-forge, fetched on first use."""
    folder = programs.cached(
        package.replace("==", "-"),
        package,
        lambda line: print(line, file=sys.stderr),
        lambda into: programs.from_conda_forge([package], into),
    )
    return folder / "bin" / name


def render() -> dict[Path, str]:
    """Every generated file under manifests/, by its path in the repository. crds/ must be up to date."""
    base, pins, archive = _templates(), _templates("pins"), _templates("archive")
    files = {Path("manifests/base", name): text for name, text in base.items()}
    for folder, templates in (("pins", pins), ("archive", archive)):
        files |= {Path("manifests", folder, name): text for name, text in templates.items() if name not in base}
    patch = list(_additions(_deployment(base), _deployment(pins)))
    files[Path("manifests/pins/operator-patch.yaml")] = yaml.safe_dump(patch, sort_keys=False)
    # Helm reads nothing outside the chart.
    definitions = [path.read_text().removeprefix("---\n") for path in sorted((ROOT / "crds").glob("*.yaml"))]
    files[CHART / "definitions/crds.yaml"] = "---\n".join(definitions)
    return {path: f"# Written by `make generate`. Do not edit.\n{text}" for path, text in files.items()}


def _templates(*enabled: str) -> dict[str, str]:
    """What each template renders to, comments included."""
    values = "createNamespace=true,criticalPodQuota=true,installCRDs=false"
    values += "".join(f",{part}.enabled=true" for part in enabled)
    helm = program(HELM, "helm")
    command = [str(helm), "template", "devledger", str(ROOT / CHART), "--namespace", DEFAULT_NAMESPACE, "--set", values]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    parts = re.split(r"^---\n# Source: devledger/templates/(.+)\n", output, flags=re.MULTILINE)
    documents: dict[str, list[str]] = {}
    for name, text in zip(parts[1::2], parts[2::2], strict=True):
        documents.setdefault(name, []).append(text.strip() + "\n")
    return {name: "---\n".join(texts) for name, texts in documents.items()}


def _deployment(templates: dict[str, str]) -> Any:
    return next(item for item in yaml.safe_load_all(templates["operator.yaml"]) if item["kind"] == "Deployment")


def _additions(before: Any, after: Any, pointer: str = "") -> Iterator[dict[str, Any]]:
    """A JSON patch that appends to lists. It leaves the rest alone, so that an edit of the base survives it."""
    if before == after:
        return
    if isinstance(before, dict) and before.keys() == after.keys():
        for key in before:
            yield from _additions(before[key], after[key], f"{pointer}/{key}")
    elif isinstance(before, list) and len(before) <= len(after):
        for index, item in enumerate(before):
            yield from _additions(item, after[index], f"{pointer}/{index}")
        for item in after[len(before) :]:
            yield {"op": "add", "path": f"{pointer}/-", "value": item}
    else:
        raise ValueError(f"with pins, the operator's {pointer} differs by more than the end of a list")
