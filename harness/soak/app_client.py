"""The calls that the apps have in common. Each validates its response, and records it as evidence."""

import asyncio
import contextlib
import itertools
import random
import re
import time
from collections.abc import Coroutine, Mapping
from typing import Any

from .. import waspy
from ..client import Json, Response, build_request
from ..waspy import MESSAGES
from .deployment import Deployment
from .evidence import RECEIPT_PREFIX, Kind, Report, Source
from .replica import Replica

CLIENT_TIMEOUT = 60
WASPY_ID = re.compile(rb'"id":"([-0-9a-f]{36})"')


class AppClient:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment, self.evidence, self.numbers = deployment, deployment.evidence, itertools.count()
        self.open_calls: set[asyncio.Task[Any]] = set()
        self._exception: BaseException | None = None

    def spawn(self, *calls: Coroutine[Any, Any, object]) -> None:
        for task in map(asyncio.create_task, calls):
            self.open_calls.add(task)
            task.add_done_callback(self._remove_task)

    def _remove_task(self, task: asyncio.Task[object]) -> None:
        self.open_calls.remove(task)
        if not task.cancelled():
            self._exception = self._exception or task.exception()

    async def join_calls(self) -> None:
        """Waits for every open call, and raises the first exception of any."""
        await asyncio.gather(*self.open_calls)
        if self._exception:
            raise self._exception

    def build_message(self, template: str | None, to: str | None = None) -> Json:
        return waspy.build_message(next(self.numbers), template, to)

    async def send_message(
        self,
        replica: Replica,
        message: Json,
        key: str,
        headers: Mapping[str, str] | None = None,
        *,
        kind: Kind = Kind.ORDINARY,
        timeout: float = CLIENT_TIMEOUT,
    ) -> str:
        """Returns the outcome."""
        data = build_request("POST", MESSAGES, message, key, headers)
        outcome = await self.send_request(replica, data, timeout, message["clientRef"])
        self.record_outcome(kind, message, outcome)
        return outcome

    def record_outcome(self, kind: Kind, message: Json, outcome: str) -> None:
        outcomes, reference = self.evidence.outcomes, message["clientRef"]
        outcomes[reference] = (*outcomes.get(reference, (kind,)), outcome)

    async def send_request(
        self, replica: Replica, data: bytes, timeout: float = CLIENT_TIMEOUT, reference: str | None = None
    ) -> str:
        """Returns the outcome. `timeout` starts when `data` is written, so a `timeout` outcome implies a request."""
        process_state, client, started_at = replica.process_state, replica.proxy.client, time.monotonic()
        try:
            connection = await client.acquire_connection()
            async with asyncio.timeout(timeout):
                response = await client.exchange_on(connection, data)
        except TimeoutError:
            self.evidence.bad_responses["no response"] += timeout == CLIENT_TIMEOUT
            return "timeout"
        except ConnectionError:
            # A resumed process may close a connection as idle before it reads the request.
            if not process_state.is_stopping and process_state.responsive_since <= started_at:
                self.evidence.bad_responses[f"connection to {client.port} lost at {time.strftime('%T')}"] += 1
            return "connection-lost"
        if response.status >= 400:
            return self._validate_failure(response)
        if response.headers.get("x-proxy-outcome") == "stored":
            if process_state.is_upgraded and self.deployment.store_restored_at <= started_at:
                process_state.storing_since = min(process_state.storing_since, time.monotonic())
            return response.headers["location"]
        if reference:
            match = WASPY_ID.search(response.body)
            waspy_id = match[1].decode() if match else "missing"
            self.evidence.reports.add(Report(Source.RESPONSE, "", "sent", reference, waspy_id))
        return "accepted"

    def _validate_failure(self, response: Response) -> str:
        outcome = response.headers.get("x-proxy-outcome")
        try:
            response.json()["error"]["code"]
        except (ValueError, KeyError):
            self.evidence.bad_responses["failure without error.code"] += 1
        self.evidence.bad_responses["5xx without an outcome"] += response.status >= 500 and not outcome
        return outcome or "rejected"

    async def cancel_receipt(self, receipt: str, key: str) -> None:
        if data := await self._fetch_data("DELETE", receipt, key):
            self.evidence.add_lookup_object(Source.LOOKUP, data)

    async def look_up_receipt(self, receipt: str, reference: str, key: str) -> None:
        """Uses the receipt's `Location`, Waspy's own route, or a search by `clientRef`."""
        request_id = receipt.removeprefix(RECEIPT_PREFIX)
        interface = random.choice(["location", "message", "search"]) if self.deployment.is_upgraded else "location"
        if interface == "location":
            if data := await self._fetch_data("GET", receipt, key):
                self.evidence.add_lookup_object(Source.LOOKUP, data)
        elif interface == "message":
            data = await self._fetch_data("GET", f"{MESSAGES}/{request_id}", key)
            if data and data["id"] == request_id:
                self.evidence.add_lookup_object(Source.LOOKUP, data)
            elif data:
                self.evidence.reports.add(Report(Source.LOOKUP, request_id, "sent", reference, data["id"]))
        elif (rows := await self._fetch_data("GET", f"/_proxy/outbox?clientRef={reference}", key)) is not None:
            self.evidence.bad_responses["search without the receipt"] += request_id not in [row["id"] for row in rows]
            for row in rows:
                self.evidence.add_lookup_object(Source.LOOKUP, row)

    async def _fetch_data(self, method: str, path: str, key: str) -> Any:
        """Returns the `data` of a 200, or else None."""
        client = self.deployment.pick_replica().proxy.client
        with contextlib.suppress(ConnectionError):
            response = await client.exchange(build_request(method, path, key=key), CLIENT_TIMEOUT)
            self.evidence.bad_responses[f"404 for a lookup below {path[:14]}"] += response.status == 404
            if response.status == 200:
                return response.json()["data"]
        return None
