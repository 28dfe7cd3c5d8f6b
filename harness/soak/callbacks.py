"""An unreliable receiver of the outbox's callbacks, which verifies their Standard Webhooks signatures."""

import asyncio
import base64
import hmac
import json
import random
import time

from ..client import HOST, Receiver
from ..launcher import Launcher, get_local_url
from .evidence import Evidence, Source

SIGNING_KEY = b"the soak test's callback secret."
SECRET = f"whsec_{base64.b64encode(SIGNING_KEY).decode()}"
FAILURE_RATE = 0.02
SUCCESS = b"HTTP/1.1 204 No Content\r\n\r\n"
FAILURES = [
    b"HTTP/1.1 500 Internal Server Error\r\ncontent-length: 0\r\n\r\n",
    b"HTTP/1.1 302 Found\r\nlocation: /moved\r\ncontent-length: 0\r\n\r\n",
    None,
]
"""`None` closes the connection."""


class CallbackReceiver:
    url: str

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.outage_end = 0.0
        """Until this `time.monotonic`, every callback fails."""

    async def start(self, launcher: Launcher) -> None:
        server = await asyncio.get_running_loop().create_server(lambda: _CallbackProtocol(self), HOST, 0, backlog=1024)
        launcher.callback(server.close)
        self.url = f"{get_local_url(server.sockets[0].getsockname()[1])}/callback"

    def handle_callback(self, request_line: bytes, headers: dict[bytes, bytes], body: bytes) -> bytes | None:
        """Returns the response. A callback that fails is not recorded, so the proxy must repeat it."""
        evidence = self.evidence
        if time.monotonic() < self.outage_end or random.random() < FAILURE_RATE:
            evidence.counts["failed callbacks"] += 1
            return random.choice(FAILURES)
        content = b".".join([headers.get(b"webhook-id", b""), headers.get(b"webhook-timestamp", b""), body])
        signature = b"v1," + base64.b64encode(hmac.digest(SIGNING_KEY, content, "sha256"))
        event = json.loads(body)
        if signature not in headers.get(b"webhook-signature", b"").split():
            evidence.bad_responses["callback with an invalid signature"] += 1
        if not request_line.startswith(b"POST /callback/"):
            evidence.bad_responses["callback that followed a redirect"] += 1
        if event["type"] != f"outbox.{event['data']['status']}":
            evidence.bad_responses["callback whose type contradicts data.status"] += 1
        evidence.add_lookup_object(Source.CALLBACK, event["data"])
        evidence.acknowledged_callbacks.add(event["data"]["id"])
        evidence.pending_callbacks.discard(event["data"]["id"])
        return SUCCESS


class _CallbackProtocol(Receiver):
    def __init__(self, receiver: CallbackReceiver) -> None:
        self.receiver, self.received = receiver, b""

    def receive(self, data: bytes) -> None:
        self.received += data
        head, blank_line, body = self.received.partition(b"\r\n\r\n")
        request_line, *lines = head.split(b"\r\n")
        headers = {name.lower(): value for name, _, value in (line.partition(b": ") for line in lines)}
        if not blank_line or len(body) < int(headers.get(b"content-length", 0)):
            return
        self.received = b""
        if response := self.receiver.handle_callback(request_line, headers, body):
            self.transport.write(response)
        else:
            self.transport.abort()
