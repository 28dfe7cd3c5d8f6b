"""The faults that the soak test injects, one at a time."""

import asyncio
import contextlib
import itertools
import math
import random
import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial

from ..client import build_request
from ..waspy import CHANNELS, MESSAGES
from .app_client import CLIENT_TIMEOUT
from .apps import Apps
from .deployment import WINDOW, PostgresDeployment
from .replica import Replica

Fault = Callable[[], Awaitable[None]]


class FaultInjector:
    def __init__(self, apps: Apps, interval: float) -> None:
        """`interval` is the seconds between two faults. Their durations are proportional to it."""
        self.apps, self.client, self.deployment, self.interval = apps, apps.client, apps.deployment, interval
        self.rejection_code = "PLAN_EXPIRED"
        self.is_stopped = False
        self._replicas = itertools.cycle(self.deployment.replicas)
        self._replica = self.deployment.replicas[0]
        """The target of the next fault."""
        self._faults: dict[str, Fault] = {
            "full disk": self.fill_disk,
            "burst": self.send_burst,
            "bad callers": self.send_bad_requests,
            "Waspy's outage": self.start_outage,
            "database outage": self.interrupt_database,
            "freeze": self.freeze_replica,
            "account-wide rejection": self.reject_all_messages,
            "callback receiver's outage": self.start_callback_outage,
        }
        if isinstance(self.deployment, PostgresDeployment):
            self._faults["PgBouncer's outage"] = partial(self.interrupt_pgbouncer, self.deployment)

    async def inject_each_once(self) -> None:
        """All restarts are here, which leaves each replica one long-running process in which a leak would show."""
        await asyncio.sleep(self.interval * 4)
        await self._inject_after_delay(self.interval, "upgrade", self.upgrade)
        stop_signals = [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGKILL]
        for index, (name, fault) in enumerate(self._faults.items()):
            if index < len(stop_signals):
                restart = partial(self.restart, stop_signals[index], has_descriptor_limit=name == "bad callers")
                await self._inject_after_delay(self.interval, stop_signals[index].name, restart)
            await self._inject_after_delay(self.interval, name, fault)

    async def inject_until_stopped(self) -> None:
        for name, fault in itertools.cycle(self._faults.items()):
            if self.is_stopped:
                return
            self._replica = random.choice(self.deployment.replicas)
            await self._inject_after_delay(self.interval * 1.5, name, fault)

    async def _inject_after_delay(self, delay: float, name: str, fault: Fault) -> None:
        await asyncio.sleep(delay)
        if not self.is_stopped:
            evidence, uptime = self.deployment.evidence, time.time() - self.deployment.sandbox_started_at
            progress = f"{time.strftime('%T')}, {uptime:.0f} s, {len(evidence.outcomes):,} messages"
            print(f"{type(self.deployment).__name__}, {progress}: {name}", flush=True)
            await fault()
            evidence.counts[name] += 1

    async def upgrade(self) -> None:
        """The outage leaves a backlog for the migration."""
        await self.start_outage()
        await asyncio.sleep(self.interval / 8)
        await self.deployment.upgrade()

    async def restart(self, stop_signal: signal.Signals, has_descriptor_limit: bool) -> None:
        self._replica = next(self._replicas)
        await self.deployment.restart(self._replica, stop_signal, has_descriptor_limit)

    async def freeze_replica(self) -> None:
        """In a full run this outlasts the leader's lease."""
        deployment, state, process = self.deployment, self._replica.process_state, self._replica.proxy.process
        with deployment.record_interval(deployment.unshared_intervals):
            state.responsive_since = math.inf
            process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(self.interval)
            process.send_signal(signal.SIGCONT)
            state.responsive_since = time.monotonic()
        deployment.frozen_intervals.append(deployment.unshared_intervals[-1])

    async def fill_disk(self) -> None:
        with self.deployment.record_store_failure():
            await self.deployment.fill_disk(self.interval / 2)

    async def interrupt_database(self) -> None:
        with self.deployment.record_store_failure():
            await self.deployment.interrupt_database(self.interval / 2)

    async def interrupt_pgbouncer(self, deployment: PostgresDeployment) -> None:
        with deployment.record_store_failure():
            await deployment.interrupt_pgbouncer(self.interval / 4)

    async def start_outage(self) -> None:
        length = {"length": f"{round(self.interval / 4 * 1000)}ms"}
        await self.deployment.sandbox.post("/sandbox/outage", length)

    async def start_callback_outage(self) -> None:
        self.deployment.callback_receiver.outage_end = time.monotonic() + self.interval / 2

    async def reject_all_messages(self) -> None:
        """Waspy rejects every message, as for a lapsed plan, until the circuit breaker of a new backlog has opened."""
        sandbox = self.deployment.sandbox
        await sandbox.post("/sandbox/rejection", {"status": 402, "code": self.rejection_code, "length": "5m"})
        template, deadline = f"backlog_{next(self.client.numbers)}", time.monotonic() + 3 * WINDOW
        self.deployment.evidence.rejected_backlogs.append(await self.apps.store_backlog(self._replica, template))
        await asyncio.sleep(self.interval / 5)
        while time.monotonic() < deadline:
            if any(row["template"] == template and row["blocked"] for row in await self.deployment.get_outbox_rows()):
                break
            await asyncio.sleep(0.5)
        await sandbox.post("/sandbox/rejection", {})

    async def send_burst(self) -> None:
        """A campaign with a short timeout, so that its clients disconnect while their messages are queued."""
        count = min(self.deployment.limit // 2, 1000)
        self.client.spawn(*(self.apps.disconnect_without_retry(self._replica, "burst", "ok") for _ in range(count)))

    async def send_bad_requests(self) -> None:
        """Sends one round of malformed and abusive requests."""
        head = f"POST {MESSAGES} HTTP/1.1\r\nhost: localhost\r\n".encode()
        malformed = [
            head + b"content-length: 10000000000\r\n\r\n",
            head + b"transfer-encoding: chunked\r\n\r\n" + (b"10000\r\n" + b"x" * 65536 + b"\r\n") * 40,
            head + b"x-big: " + b"x" * 500_000,
            b"\x16\x03\x01 not HTTP\r\n\r\n",
            *[head] * 350,
            *[head + b"content-length: 100\r\n\r\n{"] * 350,
        ]
        unusual = [
            build_request("POST", MESSAGES, b"[" * 200_000),
            build_request("POST", MESSAGES, b'{"to":"\xff","to":1}', headers={"Idempotency-Key": "k" * 300}),
            build_request("GET", CHANNELS, headers={"Prefer": "wait=soon"}),
            *[build_request("POST", "/api/v2/media", b"x" * 1_000_000)] * 40,
            *[build_request("GET", CHANNELS, key="wspy_revoked")] * 100,
            *[
                build_request("GET", f"/api/v2/{n}", key=f"wspy_{n}")
                for n in itertools.islice(self.client.numbers, 200)
            ],
        ]
        replica = self._replica
        self.client.spawn(*(self._write_and_wait(replica, data) for data in malformed))
        self.client.spawn(*(self.client.send_request(replica, data) for data in unusual))

    async def _write_and_wait(self, replica: Replica, data: bytes) -> None:
        """The proxy must respond or close the connection, because this client never completes its request."""
        try:
            with contextlib.suppress(ConnectionError):
                await replica.proxy.client.exchange(data, CLIENT_TIMEOUT, reuse=False)
        except TimeoutError:
            self.client.evidence.bad_responses["stalled connection kept"] += 1
