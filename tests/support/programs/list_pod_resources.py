"""Calls the kubelet's List once, as a metrics exporter would, and prints JSON: list_pod_resources.py FOLDER."""

import json
import os
import sys

import grpc

from devledger.kubelet.proto import podresources_pb2 as pb


def main():
    # A relative path stays within the 108 bytes of a socket's address.
    os.chdir(sys.argv[1])
    with grpc.insecure_channel("unix:kubelet.sock") as channel:
        reply = pb.ListResponse.FromString(channel.unary_unary("/v1.PodResourcesLister/List")(b"", timeout=10))
    listed = {}
    for pod in reply.pods:
        for container in pod.containers:
            held = listed.setdefault(f"{pod.namespace}/{pod.name}", {}).setdefault(container.name, {})
            for devices in container.devices:
                held[devices.resource_name] = sorted({*held.get(devices.resource_name, []), *devices.ids})
    print(json.dumps(listed))


if __name__ == "__main__":
    main()
