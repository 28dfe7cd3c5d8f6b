"""The apps that generate the traffic. None sends an Idempotency-Key or `Prefer` unless stated."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any

from ..client import Json, build_request
from ..waspy import BATCH
from .app_client import AppClient
from .deployment import CRON_KEY, EXPIRING_TEMPLATE, NOTIFIED_KEY, SALE_TEMPLATES, WINDOW
from .evidence import RECEIPT_PREFIX, Kind, StoreDependency
from .monitor import Monitor
from .replica import Replica
from .send_window import WINDOWED_TEMPLATE

TICK_SECONDS = 0.02
MAX_OPEN_CALL_COUNT = 2500
MAX_BACKLOG_SECONDS = 10
# Above the 900 ms after which a request is abandoned, and below the 8 s after which its attempt times out.
SHORT_TIMEOUT = 3
# How long a proxy gets to store the message of a client that has disconnected.
STORE_TIMEOUT = 3
SHOP_KEY, CRM_KEY = "wspy_shop", "wspy_crm"
UNRESPONSIVE = "after a freeze or a shortage of descriptors"
PREFER_ASYNC = {"Prefer": "respond-async"}

App = Callable[[Replica], Coroutine[Any, Any, object]]


class Apps:
    def __init__(self, client: AppClient) -> None:
        self.client, self.deployment, self.evidence = client, client.deployment, client.evidence

    async def run(self, messages_per_second: int, monitor: Monitor) -> None:
        """Sends at that rate, but pauses while the proxies are behind, so that a slow machine only prolongs the run."""
        # Each app's weight, and its messages in one call.
        mix: list[tuple[App, int, int]] = [
            (self.send_chat, 220, 1),
            (self.send_template, 410, 1),
            (self.send_batch, 4, 10),
            (self.disconnect_and_retry, 12, 1),
            (self.disconnect_without_retry, 8, 1),
            (self.send_in_window, 25, 1),
            (self.send_poison, 3, 1),
            (self.send_stored_template, 230, 1),
            (partial(self.send_stored_template, has_own_key=True), 50, 1),
            (partial(self.send_batch, key=NOTIFIED_KEY, headers=PREFER_ASYNC), 3, 10),
            (self.send_with_wait, 20, 1),
            (self.send_expiring, 5, 1),
            (self.send_ordered_messages, 5, 3),
            (self.send_and_cancel, 5, 1),
        ]
        weighted_apps = [(app, message_count) for app, weight, message_count in mix for _ in range(weight)]
        credit = 0.0
        for tick in itertools.count():
            started_at = time.monotonic()
            await asyncio.sleep(TICK_SECONDS)
            # The credit is capped, so that a stall of this process does not cause a burst.
            credit = min(credit + (time.monotonic() - started_at) * messages_per_second, messages_per_second / 5)
            replica = self.deployment.pick_replica()
            if (
                len(self.client.open_calls) > MAX_OPEN_CALL_COUNT
                or monitor.backlog_count > messages_per_second * MAX_BACKLOG_SECONDS
                or replica.process_state.is_stopping
            ):
                continue
            while credit >= 1:
                app, message_count = random.choice(weighted_apps)
                self.client.spawn(app(replica))
                credit -= message_count
            if tick % 200 == 0:
                self.client.spawn(self.resend_list_after_failure(replica), self.repeat_list(replica))

    # Apps that wait for Waspy's response

    async def send_chat(self, replica: Replica) -> None:
        """Uses few recipients, so that some messages wait behind another to the same recipient."""
        message = self.client.build_message(None, f"+1444{random.randrange(5000):07}")
        await self.client.send_message(replica, message, "wspy_bot")

    async def send_template(self, replica: Replica) -> None:
        """Retries after `unknown`, which only the same process recognises."""
        process_state, message = replica.process_state, self.client.build_message(random.choice(["promo", "order"]))
        if await self.client.send_message(replica, message, CRM_KEY) == "unknown" and not process_state.is_stopping:
            self.evidence.counts["retries after `unknown`"] += 1
            await self.client.send_message(replica, message, CRM_KEY)

    async def send_batch(self, replica: Replica, key: str = CRM_KEY, headers: Mapping[str, str] | None = None) -> None:
        messages = [self.client.build_message("digest") for _ in range(10)]
        data = build_request("POST", BATCH, {"messages": messages}, key, headers)
        outcome = await self.client.send_request(replica, data)
        for message in messages:
            self.client.record_outcome(Kind.BATCH_ITEM, message, outcome)

    async def send_in_window(self, replica: Replica) -> None:
        if self.deployment.is_upgraded:
            message = self.client.build_message(WINDOWED_TEMPLATE)
            self.evidence.windowed_references.add(message["clientRef"])
            await self.client.send_message(replica, message, SHOP_KEY)

    async def send_poison(self, replica: Replica) -> None:
        """Shares its flow with valid messages. Half of the poison messages are stored."""
        if self.deployment.is_upgraded:
            headers = {"X-Sandbox-Fault": "json-500*", **random.choice([PREFER_ASYNC, {}])}
            message = self.client.build_message(random.choice(SALE_TEMPLATES))
            self.evidence.counts["poison messages"] += 1
            await self.client.send_message(replica, message, SHOP_KEY, headers, kind=Kind.POISON)

    async def resend_list_after_failure(self, replica: Replica) -> None:
        """Like n8n, resends the whole list because one number is invalid. The proxy deduplicates such a list."""
        state, started_at, name = replica.process_state, time.monotonic(), f"list_{next(self.client.numbers)}"
        messages = [self.client.build_message(name, to) for to in ["bad number", *[None] * 29]]
        invalid_outcome, *outcomes = await self._send_list(replica, Kind.ORDINARY, messages)
        # After a receipt the app has seen no failure, and a second list would be a new one.
        has_failed = not invalid_outcome.startswith(RECEIPT_PREFIX)
        if has_failed and time.monotonic() - started_at < WINDOW / 2 and not state.is_stopping:
            self.evidence.counts["lists resent after a failure"] += 1
            await self._send_list(replica, Kind.ORDINARY, messages)
            if outcomes.count("accepted") < 3:
                self._record_unprotected("in a list of which Waspy had accepted fewer than three", *messages)
            elif not state.is_responsive_since(started_at):
                self._record_unprotected(UNRESPONSIVE, *messages)

    async def repeat_list(self, replica: Replica) -> None:
        """Nothing has failed, so the same messages must be delivered a second time."""
        name = f"reminder_{next(self.client.numbers)}"
        messages = [self.client.build_message(name) for _ in range(random.choice([1, 10]))]
        if set(await self._send_list(replica, Kind.INTENTIONAL_REPEAT, messages)) == {"accepted"}:
            self.evidence.counts["lists repeated intentionally"] += 1
            await self._send_list(replica, Kind.INTENTIONAL_REPEAT, messages)

    async def _send_list(self, replica: Replica, kind: Kind, messages: Sequence[Json]) -> list[str]:
        calls = (self.client.send_message(replica, message, "wspy_flows", kind=kind) for message in messages)
        return await asyncio.gather(*calls)

    # Apps with a short timeout

    async def disconnect_and_retry(self, replica: Replica) -> None:
        """Retries through another replica, if there is one."""
        first_state, started_at, message = replica.process_state, time.monotonic(), self.client.build_message("promo")
        # The stall ensures that no response is in transit when the client disconnects.
        headers = {"X-Sandbox-Fault": random.choice(["stall:before", "stall:after"])}
        if await self.client.send_message(replica, message, CRM_KEY, headers, timeout=SHORT_TIMEOUT) != "timeout":
            return
        # asyncio closes the abandoned connection only in its next iteration; a real client has closed it by now.
        await asyncio.sleep(random.choice([0, 0, 1]))
        second = self.deployment.pick_replica(excluded=replica) if self.deployment.is_upgraded else replica
        second_state = second.process_state
        await self.client.send_message(second, message, CRM_KEY, headers)
        self.evidence.retried_references.add(message["clientRef"])
        if not first_state.is_responsive_since(started_at):
            self._record_unprotected(UNRESPONSIVE, message)
        elif second_state is not first_state:
            self._record_store_dependency(message, started_at, replica, second)
            is_healthy = first_state.is_healthy_since(started_at) and second_state.is_healthy_since(started_at)
            if first_state.is_killed or not is_healthy:
                self._record_unprotected("through another process, around a restart or a store failure", message)

    async def disconnect_without_retry(
        self, replica: Replica, template: str = "invoice", fault: str = "stall:before"
    ) -> None:
        """With the default `fault`, the message is delivered only if the proxy retries it after the disconnect."""
        state, started_at, message = replica.process_state, time.monotonic(), self.client.build_message(template)
        headers, timeout = {"X-Sandbox-Fault": fault}, random.choice([0.3, SHORT_TIMEOUT])
        if await self.client.send_message(replica, message, CRON_KEY, headers, timeout=timeout) == "timeout":
            await asyncio.sleep(STORE_TIMEOUT)
            if state.is_healthy_since(started_at) and not state.is_killed:
                self.evidence.disconnected_references.append(message["clientRef"])
                self._record_store_dependency(message, started_at, replica)

    def _record_unprotected(self, reason: str, *messages: Json) -> None:
        self.evidence.unprotected_retries |= {message["clientRef"]: reason for message in messages}

    def _record_store_dependency(self, message: Json, started_at: float, *replicas: Replica) -> None:
        ports, now = [replica.proxy.port for replica in replicas], time.time()
        start = now - (time.monotonic() - started_at)
        self.evidence.store_dependencies[message["clientRef"]] = StoreDependency(ports, start, now)

    # Apps that ask for a receipt

    async def send_stored_template(self, replica: Replica, has_own_key: bool = False) -> None:
        """Retries after the restart if a crash loses the receipt, and looks up some of the receipts."""
        message = self.client.build_message(random.choice(SALE_TEMPLATES))
        headers = {**PREFER_ASYNC, "Idempotency-Key": f"app-{message['clientRef']}"} if has_own_key else PREFER_ASYNC
        first_state, started_at = replica.process_state, time.monotonic()
        outcome = await self.client.send_message(replica, message, SHOP_KEY, headers)
        if outcome == "connection-lost":
            # While the store fails or stalls, a message is sent from memory, and a crash loses its fingerprint.
            was_storing = first_state.is_healthy_since(started_at) and time.monotonic() - started_at < 0.5
            await asyncio.sleep(2)
            second = self.deployment.pick_replica()
            second_state, retried_at = second.process_state, time.monotonic()
            outcome = await self.client.send_message(second, message, SHOP_KEY, headers)
            self.evidence.counts["retries after a lost connection"] += 1
            if not has_own_key:
                if not (was_storing and second_state.is_healthy_since(retried_at)):
                    self._record_unprotected("after a lost connection, perhaps before it was stored", message)
                self._record_store_dependency(message, started_at, replica, second)
        if outcome.startswith(RECEIPT_PREFIX) and random.random() < self.deployment.lookup_rate:
            await asyncio.sleep(2)
            await self.client.look_up_receipt(outcome, message["clientRef"], SHOP_KEY)

    async def send_with_wait(self, replica: Replica) -> None:
        message = self.client.build_message("confirmation")
        await self.client.send_message(replica, message, "wspy_page", {"Prefer": "respond-async, wait=1"})

    async def send_expiring(self, replica: Replica) -> None:
        await self._store_message(replica, self.client.build_message(EXPIRING_TEMPLATE), Kind.OPTIONAL)

    async def send_and_cancel(self, replica: Replica) -> None:
        """Cancels immediately, which races with the first attempt."""
        outcome = await self._store_message(replica, self.client.build_message("mistake"), Kind.OPTIONAL)
        if outcome.startswith(RECEIPT_PREFIX):
            await self.client.cancel_receipt(outcome, NOTIFIED_KEY)

    async def send_ordered_messages(self, replica: Replica) -> None:
        to, started_at = f"+1333{next(self.client.numbers):07}", time.time()
        steps = [self.client.build_message("order_step", to) for _ in range(3)]
        outcomes = [await self._store_message(replica, step) for step in steps]
        # The rows that a replica of the previous release commits after another has migrated the store have no order.
        overlaps_upgrade = time.time() > self.deployment.upgrade_began_at and started_at < self.deployment.upgraded_at
        if all(outcome.startswith(RECEIPT_PREFIX) for outcome in outcomes) and not overlaps_upgrade:
            self.evidence.ordered_references.append([step["clientRef"] for step in steps])

    async def store_backlog(self, replica: Replica, template: str) -> list[str]:
        """Stores 50 messages at once, and returns their references."""
        messages = [self.client.build_message(template) for _ in range(50)]
        await asyncio.gather(*(self._store_message(replica, message) for message in messages))
        return [message["clientRef"] for message in messages]

    async def _store_message(self, replica: Replica, message: Json, kind: Kind = Kind.ORDINARY) -> str:
        return await self.client.send_message(replica, message, NOTIFIED_KEY, PREFER_ASYNC, kind=kind)
