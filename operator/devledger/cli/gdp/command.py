"""The command line of `devledger import-gdp`."""

from pathlib import Path
from typing import Annotated

import typer

from devledger.cli.output import say


def import_gdp(
    file: Annotated[
        Path,
        typer.Argument(help="Its config file, or the manifests or Helm values that run it. `-` is standard input."),
    ],
    domain: Annotated[
        str | None, typer.Option(help="The domain of the resources' names, instead of the file's.")
    ] = None,
) -> None:
    """Print the DeviceProfile for a generic-device-plugin configuration."""
    # These are imported here so that `devledger --help` need not load them.
    from devledger.api.documents import describe_path, read_text
    from devledger.cli.gdp.profiles import import_profiles
    from devledger.cli.yaml_text import to_yaml

    profiles, warnings = import_profiles(read_text(file), describe_path(file), domain)
    print(to_yaml(profiles), end="")
    for warning in warnings:
        say(f"warning: {warning}")
