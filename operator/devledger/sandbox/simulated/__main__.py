"""Runs one simulated node. The flags that a kubelet has too are spelt as the kubelet spells them."""

import argparse
from pathlib import Path

from devledger.sandbox.api import Api
from devledger.sandbox.credentials import read_token
from devledger.sandbox.simulated.kubelet import Kubelet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--server", "--hostname-override", "--root-dir"):
        parser.add_argument(flag, required=True)
    for flag in ("--authority", "--kubeconfig", "--host-root"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--feature-gates", default="")
    flags = parser.parse_args()
    api = Api(flags.server, flags.authority, read_token(flags.kubeconfig))
    reports_health = "ResourceHealthStatus=true" in flags.feature_gates.split(",")
    Kubelet(api, flags.hostname_override, flags.host_root, flags.root_dir, reports_health=reports_health).run()


if __name__ == "__main__":
    main()
