"""Samples the deployment's memory, store size and backlog, and records each stored request's final state."""

import asyncio
import contextlib
import csv
import operator
import subprocess
import sys
import time

from .deployment import CALLBACK_CALLERS, KEEP, Deployment
from .evidence import Kind, Report, Source
from .send_window import WINDOWED_TEMPLATE

SAMPLE_INTERVAL = 2
# The store purges a request `KEEP` seconds after its final state, so it must be listed more often.
LIST_INTERVAL = KEEP / 2
DRAIN_TIMEOUT = 300
COLUMNS = ("id", "state", "caller", "clientRef", "waspyId", "createdAt")
CALLBACK_CALLER_NAMES = {caller["name"] for caller in CALLBACK_CALLERS}


class Monitor:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment, self.evidence = deployment, deployment.evidence
        self.store_sizes: list[float] = []
        self.message_counts: list[int] = []
        """The total of messages at each sample."""
        self.is_sampling = True
        """Sizes are sampled only under traffic, because the drain at the end would hide a leak."""
        self.backlog_count = 0
        """Queued stored requests, apart from those that have a send window."""

    async def run(self) -> None:
        await asyncio.gather(self._sample_sizes(), self._sample_backlog(), self._list_periodically())

    async def wait_until_drained(self) -> None:
        """Waits until only poison messages are queued, and every callback has been acknowledged."""
        deadline = time.monotonic() + DRAIN_TIMEOUT
        while await self._list_requests("--state", "queued") and time.monotonic() < deadline:
            await asyncio.sleep(2)
        await self._list_requests()
        deadline = time.monotonic() + KEEP
        while self.evidence.pending_callbacks and time.monotonic() < deadline:
            await asyncio.sleep(0.5)

    async def _sample_sizes(self) -> None:
        while self.is_sampling:
            self.store_sizes.append(self.deployment.get_store_megabytes())
            self.message_counts.append(len(self.evidence.outcomes))
            for replica in self.deployment.replicas:
                if replica.process_state.is_stopping:
                    continue
                if (status := replica.proxy.process.poll()) is not None:
                    raise RuntimeError(f"a proxy exited with status {status}: {replica.proxy.log.read_text()[-2000:]}")
                replica.process_state.megabytes.append(replica.proxy.get_memory_megabytes("Rss"))
            await asyncio.sleep(SAMPLE_INTERVAL)

    async def _sample_backlog(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_INTERVAL)
            if rows := await self.deployment.get_outbox_rows():
                counts = (row["requests"]["queued"] for row in rows if row["template"] != WINDOWED_TEMPLATE)
                self.backlog_count = sum(counts)

    async def _list_periodically(self) -> None:
        while True:
            await asyncio.sleep(LIST_INTERVAL)
            await self._list_requests()

    async def _list_requests(self, *filters: str) -> int:
        """Records `outbox list`, retrying while the store fails. Returns the queued count, without poison messages."""
        for _ in range(60):
            with contextlib.suppress(subprocess.CalledProcessError):
                listing = await self.deployment.replicas[0].proxy.run("outbox", "list", "--csv", *filters)
                return await self._record_rows(listing)
            await asyncio.sleep(1)
        raise RuntimeError("`outbox list` failed 60 times in a row")

    async def _record_rows(self, listing: str) -> int:
        evidence, deployment, queued_count = self.evidence, self.deployment, 0
        rows = csv.reader(listing.removeprefix("\ufeff").splitlines())
        get_columns = operator.itemgetter(*map(next(rows).index, COLUMNS))
        # A request that was stored before the upgrade may have ended without a callback. "~" sorts after every time.
        callbacks_from = (
            time.strftime("%FT%T", time.gmtime(deployment.upgraded_at + 1)) if deployment.is_upgraded else "~"
        )
        for index, (request_id, state, caller, reference, waspy_id, created_at) in enumerate(map(get_columns, rows)):
            if state == "queued":
                queued_count += evidence.outcomes.get(reference, ())[:1] != (Kind.POISON,)
            else:
                state = evidence.listed_states[request_id] = sys.intern(state)
                evidence.reports.add(Report(Source.LIST, request_id, state, reference or None, waspy_id or None))
                needs_callback = caller in CALLBACK_CALLER_NAMES and created_at >= callbacks_from
                if needs_callback and request_id not in evidence.acknowledged_callbacks:
                    evidence.pending_callbacks.add(request_id)
            if index % 2000 == 0:
                await asyncio.sleep(0)
        return queued_count
