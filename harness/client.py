"""The HTTP client: HTTP/1.1 to a port on this machine, for responses that have a Content-Length.

It uses no library, because it must send malformed requests, disconnect at a chosen time, and leave most of a core idle
at 1,000 requests a second.
"""

import asyncio
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

HOST = "127.0.0.1"
API_KEY = "wspy_app"

Json = dict[str, Any]


def build_request(
    method: str, path: str, body: Json | bytes = b"", key: str = API_KEY, headers: Mapping[str, str] | None = None
) -> bytes:
    """Serializes one request."""
    payload = body if isinstance(body, bytes) else json.dumps(body).encode()
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
    return (
        f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(payload)}\r\n{header_lines}\r\n"
    ).encode() + payload


@dataclass(slots=True)
class Response:
    status: int
    headers: dict[str, str]
    """Keyed by lower-case name."""
    body: bytes = b""

    def json(self) -> Json:
        return cast(Json, json.loads(self.body))


class Receiver(asyncio.BufferedProtocol):
    """A protocol that reads into one shared buffer. By default, asyncio allocates 256 KiB for every read."""

    _buffer = memoryview(bytearray(256 * 1024))
    transport: asyncio.Transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.receive(bytes(self._buffer[:nbytes]))

    def receive(self, data: bytes) -> None:
        raise NotImplementedError


class _Connection(Receiver):
    """Carries one exchange at a time."""

    def __init__(self) -> None:
        self.idle_since = 0.0
        self._received = bytearray()
        self._head: Response | None = None
        self._response: asyncio.Future[Response] | None = None

    async def exchange(self, data: bytes) -> Response:
        if self.transport.is_closing():
            raise ConnectionResetError("the connection was closed before the request")
        self._response = asyncio.get_running_loop().create_future()
        self.transport.write(data)
        return await self._response

    def receive(self, data: bytes) -> None:
        self._received += data
        if not self._head:
            head, blank_line, body = self._received.partition(b"\r\n\r\n")
            if not blank_line:
                return
            status_line, *lines = head.decode("latin-1").split("\r\n")
            headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
            self._head, self._received = Response(int(status_line.split()[1]), headers), body
        if len(self._received) >= int(self._head.headers.get("content-length", 0)):
            self._head.body = bytes(self._received)
            if self._response and not self._response.done():
                self._response.set_result(self._head)
            self._head, self._received = None, bytearray()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._response and not self._response.done():
            self._response.set_exception(ConnectionResetError("the connection was closed without a response"))


class Client:
    """A client of one port, with a connection pool."""

    # Well below every server's idle timeout, so that no server closes a connection while it is being reused.
    IDLE_TIMEOUT = 2

    def __init__(self, port: int) -> None:
        self.port, self.max_idle_count = port, 128
        self._idle: list[_Connection] = []

    async def exchange(self, data: bytes, timeout: float | None = None, *, reuse: bool = True) -> Response:
        """Disconnects and raises TimeoutError after `timeout` seconds. Raises ConnectionError on a lost connection."""
        async with asyncio.timeout(timeout):
            return await self.exchange_on(await self.acquire_connection(reuse=reuse), data, reuse=reuse)

    async def acquire_connection(self, *, reuse: bool = True) -> _Connection:
        return (reuse and self._take_idle()) or await self._connect()

    async def exchange_on(self, connection: _Connection, data: bytes, *, reuse: bool = True) -> Response:
        """Writes `data` before it first yields, and disconnects if it is cancelled."""
        try:
            response = await connection.exchange(data)
        except BaseException:
            connection.transport.abort()
            raise
        if reuse and response.headers.get("connection") != "close" and len(self._idle) < self.max_idle_count:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.transport.abort()
        return response

    async def expect(self, status: int, data: bytes) -> Response:
        """Sends `data`, and raises RuntimeError unless the response has `status`."""
        response = await self.exchange(data, timeout=120)
        if response.status != status:
            raise RuntimeError(
                f"{data.splitlines()[0]!r} got status {response.status}, expected {status}: {response.body[:500]!r}"
            )
        return response

    async def get(self, path: str) -> Response:
        return await self.expect(200, build_request("GET", path))

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()

    def _take_idle(self) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if time.monotonic() - connection.idle_since < self.IDLE_TIMEOUT and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    async def _connect(self) -> _Connection:
        _, connection = await asyncio.get_running_loop().create_connection(_Connection, HOST, self.port)
        return connection
