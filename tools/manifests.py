"""Renders the kustomize base, its overlay for pins, and the archive from the Helm chart."""

import re
import subprocess
import sys
import tomllib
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


def project_version() -> str:
    """Reads the version from pyproject.toml, its only source."""
    version: str = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    return version


def render_chart_version() -> dict[Path, str]:
    """Returns Chart.yaml with the project's version. The images' tags follow from its `appVersion`."""
    path = CHART / "Chart.yaml"
    text = (ROOT / path).read_text()
    return {path: re.sub(r"^(version|appVersion): .*", rf"\1: {project_version()}", text, flags=re.MULTILINE)}


def render() -> dict[Path, str]:
    """Returns every generated file under manifests/, by its path. crds/ and Chart.yaml must be up to date."""
    base = _render_templates()
    with_pins = _render_templates("pins")
    with_archive = _render_templates("archive")

    files = {Path("manifests/base", name): text for name, text in base.items()}
    for folder, templates in (("pins", with_pins), ("archive", with_archive)):
        for name, text in templates.items():
            if name not in base:
                files[Path("manifests", folder, name)] = text
    patch = list(_append_operations(_operator_deployment(base), _operator_deployment(with_pins)))
    files[Path("manifests/pins/operator-patch.yaml")] = yaml.safe_dump(patch, sort_keys=False)
    # Helm reads nothing outside the chart.
    definitions = [path.read_text().removeprefix("---\n") for path in sorted((ROOT / "crds").glob("*.yaml"))]
    files[CHART / "definitions/crds.yaml"] = "---\n".join(definitions)
    return {path: f"# Written by `make generate`. Do not edit.\n{text}" for path, text in files.items()}


def _render_templates(*enabled: str) -> dict[str, str]:
    """Returns what each template renders to, comments included, with these optional parts turned on."""
    values = "createNamespace=true,criticalPodQuota=true,installCRDs=false,archive.volume.retain=true"
    for part in ("pins", "archive"):
        values += f",{part}.enabled={str(part in enabled).lower()}"
    helm = program(HELM, "helm")
    command = [str(helm), "template", "devledger", str(ROOT / CHART), "--namespace", DEFAULT_NAMESPACE, "--set", values]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    parts = re.split(r"^---\n# Source: devledger/templates/(.+)\n", output, flags=re.MULTILINE)
    documents: dict[str, list[str]] = {}
    for name, text in zip(parts[1::2], parts[2::2], strict=True):
        documents.setdefault(name, []).append(text.strip() + "\n")
    return {name: "---\n".join(texts) for name, texts in documents.items()}


def _operator_deployment(templates: dict[str, str]) -> Any:
    return next(item for item in yaml.safe_load_all(templates["operator.yaml"]) if item["kind"] == "Deployment")


def _append_operations(before: Any, after: Any, pointer: str = "") -> Iterator[dict[str, Any]]:
    """A JSON patch that appends to lists. It leaves the rest alone, so that an edit of the base survives it."""
    if before == after:
        return
    if isinstance(before, dict) and before.keys() == after.keys():
        for key in before:
            yield from _append_operations(before[key], after[key], f"{pointer}/{key}")
    elif isinstance(before, list) and len(before) <= len(after):
        for index, item in enumerate(before):
            yield from _append_operations(item, after[index], f"{pointer}/{index}")
        for item in after[len(before) :]:
            yield {"op": "add", "path": f"{pointer}/-", "value": item}
    else:
        raise ValueError(f"with pins, the operator's {pointer} differs by more than the end of a list")
