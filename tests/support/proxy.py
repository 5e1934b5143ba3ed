"""A proxy on loopback that stands between a sandbox's API server and devledger, and misbehaves on request.

It ends TLS with the sandbox's own certificate, so that it can tell a watch from other requests. It runs in a thread
from `fault_proxy` until that block ends.
"""

import asyncio
import contextlib
import ssl
import threading
from collections import Counter

import aiohttp
import orjson
from aiohttp import web
from yarl import URL

_FORWARDED = ("Authorization", "Accept", "Content-Type", "User-Agent")


def _status(code, reason):
    message = f"the fault proxy says {reason}"
    failure = {"status": "Failure", "code": code, "reason": reason, "message": message}
    return {"kind": "Status", "apiVersion": "v1", **failure}


_EXPIRED = orjson.dumps({"type": "ERROR", "object": _status(410, "Expired")}) + b"\n"


class _Watch:
    def __init__(self, resource):
        self.resource = resource
        self.silent = False
        self.lines = asyncio.Queue()
        """What is to be sent. None ends the stream."""


class FaultProxy:
    def __init__(self, sandbox, loop):
        self.url = None
        self.harmed = Counter()
        """How many requests and watches each kind of fault has hit."""
        self._sandbox = sandbox
        self._loop = loop
        self._fault = None
        self._refusal = None
        self._flowing = asyncio.Event()
        self._watches = set()
        self._busy = set()
        self._forwarding = set()

    def route(self, components, flags=lambda component: ()):
        """Restarts these agents and operators behind the proxy. `flags(component)` gives further flags."""
        for component in components:
            component.restart(flags(component), server=self.url)
        for component in components:
            component.wait_until_ready()

    def cut(self):
        """Within the block, every connection is reset, and so is each new one."""
        return self._during("cut", lambda: self._close(self._server.connections, "cut"))

    def stall(self):
        """Within the block nothing moves. What was held back then arrives late, even if its sender has given up."""
        return self._during("stall", self._flowing.clear)

    def expire_watches(self):
        """Within the block each watch, open or new, is told that its version is too old."""
        return self._during("expire", lambda: self._end_watches("expire", _EXPIRED))

    def refuse(self, code, reason, retry_after=None):
        """Ends the watches, and within the block answers every request with this status."""
        self._refusal = code, reason, {"Retry-After": str(retry_after)} if retry_after else {}
        return self._during("refuse", lambda: self._end_watches("refuse"))

    def silence_watches(self):
        """The watches that are open now stay open and never send again. Returns the resources that they are on."""

        def silence():
            for watch in self._watches:
                watch.silent = True
            return {watch.resource for watch in self._watches}

        return self._call(silence)

    def watches(self, *, silent=False):
        """How many watches are open, by resource."""
        return self._call(lambda: Counter(each.resource for each in self._watches if each.silent == silent))

    def close_idle_connections(self):
        """As a server does after a while. What a client has open afterwards is in use, or leaked."""
        self._call(lambda: self._close(set(self._server.connections) - self._busy, "idle"))

    def _call(self, function):
        async def call():
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    @contextlib.contextmanager
    def _during(self, fault, begin):
        self._fault = fault
        self._call(begin)
        try:
            yield
        finally:
            self._fault = None
            self._call(self._flowing.set)

    def _close(self, connections, fault):
        for connection in connections:
            if connection.transport:
                self.harmed[fault] += 1
                connection.transport.abort()

    def _end_watches(self, fault, last_words=b""):
        for watch in self._watches:
            self.harmed[fault] += 1
            watch.lines.put_nowait(last_words)
            watch.lines.put_nowait(None)

    async def start(self):
        pki = self._sandbox.state.pki
        serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        serving.load_cert_chain(pki / "serving.crt", pki / "serving.key")
        trusting = ssl.create_default_context(cafile=self._sandbox.authority)
        self._upstream = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=trusting, limit=0),
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=1 << 22,
        )
        self._flowing.set()
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(self._server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=serving).start()
        self.url = f"https://127.0.0.1:{self._runner.addresses[0][1]}"

    async def stop(self):
        self._close(self._server.connections, "stop")
        await self._runner.cleanup()
        await self._upstream.close()
        await asyncio.gather(*self._forwarding)

    async def _handle(self, request):
        watching = request.query.get("watch") == "true"
        self._busy.add(request.protocol)
        try:
            body = await request.read()
            if self._fault and (watching or self._fault != "expire"):
                self.harmed[self._fault] += 1
            if self._fault == "refuse":
                code, reason, headers = self._refusal
                return web.json_response(_status(code, reason), status=code, headers=headers)
            if self._fault == "expire" and watching:
                return web.Response(body=_EXPIRED, content_type="application/json")
            carry = self._stream if watching else self._relay
            if self._fault != "cut" and (answer := await carry(request, body)) is not None:
                return answer
        except (aiohttp.ClientError, ConnectionError):
            pass
        finally:
            self._busy.discard(request.protocol)
        self._close([request.protocol], "reset")
        return web.Response()

    def _send(self, request, body):
        headers = {name: request.headers[name] for name in _FORWARDED if name in request.headers}
        url = URL(self._sandbox.server + request.raw_path, encoded=True)
        return self._upstream.request(request.method, url, headers=headers, data=body or None)

    async def _copy(self, answer):
        headers = {name: answer.headers[name] for name in ("Content-Type", "Retry-After") if name in answer.headers}
        return web.Response(status=answer.status, body=await answer.read(), headers=headers)

    async def _relay(self, request, body):
        async def forward():
            await self._flowing.wait()
            with contextlib.suppress(aiohttp.ClientError, ConnectionError, RuntimeError):
                async with self._send(request, body) as answer:
                    return await self._copy(answer)

        # Shielded, because a request that has left its sender is not called back when the sender hangs up.
        task = asyncio.create_task(forward())
        self._forwarding.add(task)
        task.add_done_callback(self._forwarding.discard)
        response = await asyncio.shield(task)
        await self._flowing.wait()
        return response

    async def _stream(self, request, body):
        await self._flowing.wait()
        async with self._send(request, body) as answer:
            if answer.status != 200:
                return await self._copy(answer)
            watch = _Watch(request.path.rpartition("/")[2])

            async def read():
                with contextlib.suppress(aiohttp.ClientError):
                    async for line in answer.content:
                        watch.lines.put_nowait(line)
                watch.lines.put_nowait(None)

            response = web.StreamResponse(headers={"Content-Type": "application/json"})
            await response.prepare(request)
            self._watches.add(watch)
            reading = asyncio.create_task(read())
            try:
                while (line := await watch.lines.get()) is not None or watch.silent:
                    await self._flowing.wait()
                    if line and not watch.silent:
                        await response.write(line)
            finally:
                self._watches.discard(watch)
                reading.cancel()
            return response


@contextlib.contextmanager
def fault_proxy(sandbox):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    proxy = FaultProxy(sandbox, loop)
    try:
        asyncio.run_coroutine_threadsafe(proxy.start(), loop).result()
        try:
            yield proxy
        finally:
            asyncio.run_coroutine_threadsafe(proxy.stop(), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
