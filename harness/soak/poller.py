"""A CRM that polls a contact through the proxies, while the contact is changed directly in the sandbox."""

import asyncio
import contextlib
import itertools

from ..client import Response, build_request
from .app_client import CLIENT_TIMEOUT, AppClient

CONTACTS = "/api/v2/contacts"
EXTERNAL_KEY = "wspy_external"
"""Its requests bypass the proxies, so they are not counted against the proxies' limit."""
POLL_INTERVAL = 0.5
POLLS_PER_INTERVAL = 5


class Poller:
    def __init__(self, client: AppClient) -> None:
        self.client = client

    async def run(self) -> None:
        """A poll does not wait for the previous one, so that it can arrive while a stalled attempt is in flight."""
        created = await self._write_directly("POST", CONTACTS, {"phoneNumber": "+12220000000"})
        path = f"{CONTACTS}/{created.json()['data']['id']}"
        for version in itertools.count():
            await self._write_directly("PATCH", path, {"version": version})
            self.client.spawn(*(self._poll(path, version) for _ in range(POLLS_PER_INTERVAL)))
            await asyncio.sleep(POLL_INTERVAL)

    async def _write_directly(self, method: str, path: str, body: dict[str, object]) -> Response:
        """Retries during an outage and after a 429."""
        data = build_request(method, path, body, EXTERNAL_KEY, {"X-Sandbox-Fault": "ok"})
        while (response := await self.client.deployment.sandbox.client.exchange(data)).status >= 429:
            await asyncio.sleep(1)
        return response

    async def _poll(self, path: str, min_version: int) -> None:
        counts, proxy = self.client.evidence.counts, self.client.deployment.pick_replica().proxy
        with contextlib.suppress(ConnectionError, TimeoutError):
            response = await proxy.client.exchange(build_request("GET", path, key="wspy_poller"), CLIENT_TIMEOUT)
            if response.status == 200:
                counts["polls"] += 1
                counts["stale polls"] += response.json()["data"].get("version", -1) < min_version
