"""One gRPC service on a Unix socket, in the kubelet's place."""

import contextlib

import grpc

from devledger.kubelet import channel


@contextlib.asynccontextmanager
async def serving(socket, service, **methods):
    """Each method takes and returns bytes."""
    socket.parent.mkdir(parents=True, exist_ok=True)
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(service, handlers)])
    with channel.address(socket) as address:
        server.add_insecure_port(address)
        await server.start()
        try:
            yield
        finally:
            await server.stop(0.1)
