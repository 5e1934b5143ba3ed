"""The node's part of a DRA driver: dra_driver.py NAME SOCKET SERVER AUTHORITY, with a token in $TOKEN."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from devledger.sandbox.api import Api


def main(driver, socket, server_url, authority):
    pb = grpc.protos("dra.proto")
    api = Api(server_url, Path(authority), os.environ["TOKEN"])

    def get_info(*_):
        return pb.PluginInfo(type="DRAPlugin", name=driver, supported_versions=["v1.DRAPlugin"]).SerializeToString()

    def notify(request, _):
        status = pb.RegistrationStatus.FromString(request)
        print("registered", status.registered, status.error, flush=True)
        return b""

    def prepare(request, _):
        reply = pb.Outcomes()
        for claim in pb.Claims.FromString(request).claims:
            allocation = api.get("resourceclaims", claim.name, claim.namespace)["status"]["allocation"]
            for result in allocation["devices"]["results"]:
                cdi_ids = [f"{driver}/card={result['device']}"]
                device = {"requests": [result["request"]], "pool": result["pool"], "name": result["device"]}
                reply.claims[claim.uid].devices.add(**device, cdi_ids=cdi_ids)
        return reply.SerializeToString()

    def unprepare(request, _):
        claims = pb.Claims.FromString(request).claims
        return pb.Outcomes(claims={claim.uid: pb.Outcome() for claim in claims}).SerializeToString()

    services = {
        "pluginregistration.Registration": {"GetInfo": get_info, "NotifyRegistrationStatus": notify},
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
            "NodePrepareResources": prepare,
            "NodeUnprepareResources": unprepare,
        },
    }
    server = grpc.server(ThreadPoolExecutor(4))
    for service, methods in services.items():
        handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    main(*sys.argv[1:])
