"""The system under test: proxies, their store on a small tmpfs, and the sandbox behind a corrupting relay."""

import asyncio
import contextlib
import errno
import math
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from .. import relay
from ..client import Json, build_request
from ..launcher import Launcher, Postgres, Sandbox, Server, build_caller, get_local_url, get_postgres_url, run_command
from ..options import Options
from .callbacks import SECRET, CallbackReceiver
from .corrupter import ResponseCorrupter
from .evidence import Evidence
from .replica import ProcessState, Replica
from .send_window import SendWindowSchedule

WINDOW = 5
UPSTREAM_TIMEOUT = 2
KEEP = 90
DISK_BYTES = 2 << 30
FAULTS = "html-503,html-504,text-429,json-500,stored-500,cut,stall"
CRON_KEY, NOTIFIED_KEY = "wspy_cron", "wspy_notified"
CALLBACK_CALLERS = [build_caller(key) for key in (CRON_KEY, NOTIFIED_KEY)]
"""Each has its own callback URL. They send a small share of the messages, since a URL gets at most 100 a second."""
EXPIRING_TEMPLATE = "flash_sale"
SALE_TEMPLATES = [f"sale_{index}" for index in range(16)]


class Deployment(ABC):
    """It starts with the binary of `--baseline`, if that is given. `outbox.after` is never set."""

    REPLICA_COUNT: int
    sandbox: Sandbox
    send_window: SendWindowSchedule

    def __init__(self, launcher: Launcher, options: Options) -> None:
        self.launcher, self.options, self.disk = launcher, options, launcher.directory / "disk"
        self.evidence, self.corrupter = Evidence(), ResponseCorrupter()
        self.callback_receiver = CallbackReceiver(self.evidence)
        # The limit exceeds the send rate, so that the backlog of each fault drains. Polls and lists add 30 a second.
        self.limit = round((options.rate + 30) * WINDOW * 1.25)
        self.lookup_rate = 0.3 if options.quick else 0.02
        self.replicas: list[Replica] = []
        self.edit_settings: Callable[[Json], Json] = lambda settings: settings
        self.upgrade_began_at = self.upgraded_at = math.inf
        """The Unix times at which the first replica was stopped for the upgrade, and the last one had started."""
        self.store_restored_at = 0.0
        """The `time.monotonic` at which the store's last failure ended. Infinite during one."""
        self.unshared_intervals: list[tuple[float, float]] = []
        """Intervals, on the sandbox's clock, in which a proxy could not observe all spent tokens."""
        self.frozen_intervals: list[tuple[float, float]] = []
        """Intervals, on the sandbox's clock, in which a proxy was frozen."""
        self.sandbox_started_at = math.nan
        """The Unix time at which the sandbox's clock was zero."""

    @property
    def is_upgraded(self) -> bool:
        return self.upgraded_at < math.inf

    @abstractmethod
    async def start_store(self) -> None: ...

    @abstractmethod
    def get_store_setting(self, replica: Replica | None) -> str:
        """Returns `outbox.store` for an upgraded `replica` or, given None, for any before the upgrade."""

    @abstractmethod
    async def interrupt_database(self, seconds: float) -> None: ...

    @abstractmethod
    async def recover_from_full_disk(self) -> None: ...

    @abstractmethod
    def get_store_megabytes(self) -> float: ...

    async def start(self) -> None:
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES},mode=755", "soak", self.disk], check=True)
        self.launcher.callback(lambda: subprocess.run(["umount", "--lazy", self.disk], check=True))
        self.sandbox = await self.launcher.start_sandbox(
            limit=self.limit, window=f"{WINDOW}s", latency="5ms", fault_rate=0.02, fault_kinds=FAULTS
        )
        uptime_ms = (await self.sandbox.get_report())["uptime_ms"]
        self.sandbox_started_at = time.time() - uptime_ms / 1000
        upstream = get_local_url(await relay.start(self.launcher, self.sandbox.port, self.corrupter.forward_response))
        await self.start_store()
        await self.callback_receiver.start(self.launcher)
        binary, settings = self.options.baseline and self.options.baseline_copy, self._build_initial_settings()
        self.replicas = [
            Replica(await self.launcher.start_proxy(upstream, settings, binary=binary))
            for _ in range(self.REPLICA_COUNT)
        ]

    def _build_initial_settings(self) -> Json:
        """Only settings that the previous release accepts. Durations are scaled to `WINDOW`."""
        return {
            "shutdown_grace": "1s",
            "upstream": {"timeout": f"{UPSTREAM_TIMEOUT}s"},
            "quota": {"limit": self.limit, "window": f"{WINDOW}s"},
            "queue": {"max_wait": "15s", "max_bytes": "16MiB", "max_body": "1MiB"},
            "retry": {"delays": ["100ms", "200ms", "400ms", "800ms"], "remember": "2m"},
            "outbox": {"store": self.get_store_setting(None), "expires": "4m", "keep": f"{KEEP}s"},
            "callers": CALLBACK_CALLERS,
            "templates": [{"name": EXPIRING_TEMPLATE, "expires": "2s"}],
        }

    def _build_upgraded_settings(self, replica: Replica) -> Json:
        settings = self._build_initial_settings()
        settings["outbox"]["store"] = self.get_store_setting(replica)
        url = self.callback_receiver.url
        settings["callers"] = [{**caller, "callback_url": f"{url}/{caller['name']}"} for caller in CALLBACK_CALLERS]
        settings["templates"].append(self.send_window.build_template_settings())
        return self.edit_settings(settings)

    async def upgrade(self) -> None:
        """Replaces one replica at a time."""
        self.send_window, self.upgrade_began_at = SendWindowSchedule(), time.time()
        for replica in self.replicas:
            with self.record_interval(self.unshared_intervals, applies=self.REPLICA_COUNT == 1):
                await replica.stop(signal.SIGTERM)
                proxy = replica.proxy
                proxy.invocation = [self.options.binary_copy, *proxy.invocation[1:]]
                proxy.environment = {**proxy.environment, "WASPY_PROXY_OUTBOX_CALLBACK_SECRET": SECRET}
                await replica.start(self._build_upgraded_settings(replica))
        self.upgraded_at = time.time()

    async def restart(self, replica: Replica, stop_signal: signal.Signals, has_descriptor_limit: bool) -> None:
        with self.record_interval(self.unshared_intervals, applies=self.REPLICA_COUNT == 1):
            await replica.stop(stop_signal)
            await replica.start(self._build_upgraded_settings(replica), has_descriptor_limit)

    async def reload_periodically(self) -> None:
        """Applies each change of the send window."""
        while True:
            await asyncio.sleep(1)
            for replica in self.replicas if self.is_upgraded else []:
                replica.reload(self._build_upgraded_settings(replica))

    async def get_outbox_rows(self) -> list[Json]:
        """Returns the outbox's templates in one replica's status, or none if it does not respond."""
        with contextlib.suppress(ConnectionError, TimeoutError):
            response = await self.pick_replica().proxy.admin.exchange(build_request("GET", "/status"), 5, reuse=False)
            if outbox := response.json()["outbox"]:
                return list(outbox["templates"])
        return []

    def pick_replica(self, excluded: Replica | None = None) -> Replica:
        """Picks an available replica, as a load balancer would. It picks `excluded` only if there is no other."""
        available = [replica for replica in self.replicas if replica.is_available]
        return random.choice(
            [replica for replica in available if replica is not excluded] or available or self.replicas
        )

    @contextlib.contextmanager
    def record_interval(self, intervals: list[tuple[float, float]], applies: bool = True) -> Iterator[None]:
        started_at = time.time()
        yield
        if applies:
            intervals.append((started_at - self.sandbox_started_at, time.time() - self.sandbox_started_at))

    @contextlib.contextmanager
    def record_store_failure(self) -> Iterator[None]:
        self.store_restored_at = math.inf
        for replica in self.replicas:
            replica.process_state.storing_since = math.inf
        with self.record_interval(self.unshared_intervals, applies=self.REPLICA_COUNT > 1):
            yield
        self.store_restored_at = time.monotonic()

    async def fill_disk(self, seconds: float) -> None:
        """Allocates all free space for `seconds`, including any that the store frees."""
        # Shrinking the file system first saves the CPU time of allocating gigabytes.
        await self._resize_disk(shutil.disk_usage(self.disk).used + (64 << 20))
        filler, deadline = self.disk / "filler", time.monotonic() + seconds
        with filler.open("wb") as file:
            while time.monotonic() < deadline:
                free = shutil.disk_usage(self.disk).free
                try:
                    os.posix_fallocate(file.fileno(), filler.stat().st_size, max(free, 1))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                await asyncio.sleep(0 if free else 0.1)
        filler.unlink()
        await self._resize_disk(DISK_BYTES)
        await self.recover_from_full_disk()

    async def _resize_disk(self, byte_count: int) -> None:
        await run_command(["mount", "-o", f"remount,size={byte_count}", self.disk], self.launcher.directory)

    async def stop_when_idle(self) -> None:
        """Waits for the proxies to close their idle connections, counts their descriptors, and stops them."""
        deadline = time.monotonic() + 10 * UPSTREAM_TIMEOUT
        for replica in self.replicas:
            replica.proxy.client.close()
        for replica in self.replicas:
            while (
                replica.proxy.count_descriptors() > get_max_idle_descriptors(replica.process_state)
                and time.monotonic() < deadline
            ):
                await asyncio.sleep(0.2)
            replica.process_state.idle_descriptors = replica.proxy.count_descriptors()
        await asyncio.gather(*(replica.stop(signal.SIGTERM) for replica in self.replicas))


def get_max_idle_descriptors(process_state: ProcessState) -> int:
    """A proxy may open its few files or connections for the store after it has begun to listen."""
    return process_state.initial_descriptors + 6


class SqliteDeployment(Deployment):
    REPLICA_COUNT = 1

    async def start_store(self) -> None:
        """The proxy creates the file."""

    def get_store_setting(self, replica: Replica | None) -> str:
        return str(self.disk / "outbox.db")

    async def interrupt_database(self, seconds: float) -> None:
        """Holds the database's write lock from another connection."""
        connection = sqlite3.connect(self.disk / "outbox.db", timeout=60, check_same_thread=False)
        with contextlib.closing(connection):
            await asyncio.to_thread(connection.execute, "BEGIN IMMEDIATE")
            await asyncio.sleep(seconds)

    async def recover_from_full_disk(self) -> None:
        """SQLite recovers without a restart."""

    def get_store_megabytes(self) -> float:
        return sum(file.stat().st_size for file in self.disk.glob("outbox.db")) / 1e6


class PostgresDeployment(Deployment):
    REPLICA_COUNT = 3
    postgres: Postgres
    pgbouncer: Server

    async def start_store(self) -> None:
        # Rows are deleted after minutes here, not after a week, so autovacuum must run more often.
        flags = ["--autovacuum-naptime=10s", "--max-wal-size=256MB"]
        self.postgres = await self.launcher.start_postgres(*flags, disk=self.disk)
        self.pgbouncer = await self.launcher.start_pgbouncer(self.postgres)

    def get_store_setting(self, replica: Replica | None) -> str:
        """The first replica connects directly, and so does the previous release, which fails behind PgBouncer."""
        return get_postgres_url(self.pgbouncer.port) if replica in self.replicas[1:] else self.postgres.url

    async def interrupt_pgbouncer(self, seconds: float) -> None:
        await self.pgbouncer.stop(signal.SIGKILL)
        await asyncio.sleep(seconds)
        await self.pgbouncer.start()

    async def interrupt_database(self, seconds: float) -> None:
        """SIGQUIT terminates PostgreSQL as a crash would."""
        await self.postgres.stop(signal.SIGQUIT)
        await asyncio.sleep(seconds)
        await self.postgres.start()

    async def recover_from_full_disk(self) -> None:
        """PostgreSQL exits when it cannot write its WAL."""
        while not await self.postgres.is_ready():
            if self.postgres.process.poll() is not None:
                await self.postgres.start()
            await asyncio.sleep(0.2)

    def get_store_megabytes(self) -> float:
        sizes = []
        for file in self.disk.glob("postgres/base/*/*"):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(file.stat().st_size)
        return sum(sizes) / 1e6
