"""A device plugin that does what a JSON file says: device_plugin.py SETTINGS SOCKET."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from devledger.kubelet.proto import deviceplugin_pb2 as pb

POLL = 0.05


def settings():
    return json.loads(Path(sys.argv[1]).read_text())


def list_and_watch(_, context):
    sent = None
    while context.is_active():
        now = settings()
        reply = pb.ListAndWatchResponse()
        for name in now["devices"]:
            device = reply.devices.add(id=name, health="Unhealthy" if name in now["unhealthy"] else "Healthy")
            numa = now["numa"].get(name, [])
            for node in numa if isinstance(numa, list) else [numa]:
                device.topology.nodes.add(id=node)
        if reply != sent:
            yield reply.SerializeToString()
            sent = reply
        time.sleep(POLL)


def allocate(request, _):
    now, reply = settings(), pb.AllocateResponse()
    for wanted in pb.AllocateRequest.FromString(request).container_requests:
        print("allocating", json.dumps(list(wanted.ids)), flush=True)
        given = reply.container_responses.add(envs={now["variable"]: ",".join(sorted(wanted.ids))})
        for path in (path for name in wanted.ids for path in now["devices"][name] if now["give_paths"]):
            given.devices.add(host_path=path, container_path=path, permissions="mrw")
    time.sleep(now["allocate_seconds"])
    return reply.SerializeToString()


def serve_until_the_kubelet_restarts(socket):
    handlers = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    server = grpc.server(
        ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", handlers)]
    )
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    request = pb.RegisterRequest(version="v1beta1", endpoint=socket.name, resource_name=settings()["resource"])
    try:
        with grpc.insecure_channel(f"unix:{socket.with_name('kubelet.sock')}") as channel:
            channel.unary_unary("/v1beta1.Registration/Register")(request.SerializeToString(), timeout=5)
        print("registered", flush=True)
        while socket.exists():
            time.sleep(POLL)
    except grpc.RpcError:
        time.sleep(4 * POLL)
    server.stop(0).wait()


if __name__ == "__main__":
    while True:
        serve_until_the_kubelet_restarts(Path(sys.argv[2]))
