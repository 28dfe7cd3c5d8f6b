"""What the apps were told, and what the sandbox recorded. The checks compare the two."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from ..client import Json
from ..launcher import Sandbox

MAY_BE_DELIVERED = ("unknown", "timeout", "connection-lost")
RECEIPT_PREFIX = "/_proxy/outbox/"


class Kind(StrEnum):
    """The kinds of message that the checks distinguish."""

    ORDINARY = "ordinary"
    BATCH_ITEM = "batch item"
    INTENTIONAL_REPEAT = "intentional repeat"
    """It must be delivered as often as it was accepted."""
    OPTIONAL = "optional"
    """Its app cancels it, or its template expires in seconds."""
    POISON = "poison"
    """Every attempt gets 500."""


class Source(StrEnum):
    RESPONSE = "responses"
    LOOKUP = "lookups"
    CALLBACK = "callbacks"
    LIST = "rows of `outbox list`"


class Report(NamedTuple):
    """A final state that the proxy reported."""

    source: Source
    request_id: str
    """Of the stored request. Empty for a response."""
    state: str
    reference: str | None
    waspy_id: str | None


class StoreDependency(NamedTuple):
    """The guarantee for a message needs the proxies at `ports` to reach the store between two Unix times."""

    ports: Sequence[int]
    start: float
    end: float


@dataclass
class Evidence:
    """Messages are identified by their `clientRef`, and stored requests by their id."""

    outcomes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each message, its `Kind`, and then the outcome of each request for it.

    An outcome is `accepted`, `rejected`, `not-sent`, one of `MAY_BE_DELIVERED`, or a receipt's path.
    """
    reports: set[Report] = field(default_factory=set)
    listed_states: dict[str, str] = field(default_factory=dict)
    """The latest final state of each stored request in `outbox list`."""
    pending_callbacks: set[str] = field(default_factory=set)
    """Stored requests that have ended, and whose callback the receiver has not acknowledged."""
    acknowledged_callbacks: set[str] = field(default_factory=set)
    disconnected_references: list[str] = field(default_factory=list)
    """Messages whose client disconnected from a proxy that was able to store them."""
    retried_references: set[str] = field(default_factory=set)
    """Messages whose client disconnected and retried."""
    unprotected_retries: dict[str, str] = field(default_factory=dict)
    """Keyless messages that were retried without a guarantee of deduplication, each with the reason."""
    store_dependencies: dict[str, StoreDependency] = field(default_factory=dict)
    """For each disconnect, and each keyless retry through another process."""
    ordered_references: list[list[str]] = field(default_factory=list)
    """Sequences that must be delivered in this order."""
    rejected_backlogs: list[list[str]] = field(default_factory=list)
    """For each account-wide rejection, the messages of one flow that were sent during it."""
    windowed_references: set[str] = field(default_factory=set)
    bad_responses: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    """Events, which show what the run has covered."""

    def exclude_store_failures(self, port: int, failures: Sequence[tuple[float, float]]) -> None:
        """Withdraws the guarantees that needed the store during one of the `failures` of the proxy at `port`."""
        affected = {
            reference
            for reference, (ports, start, end) in self.store_dependencies.items()
            if port in ports and any(began <= end and start <= ended for began, ended in failures)
        }
        for reference in affected.difference(self.disconnected_references):
            self.unprotected_retries.setdefault(reference, "through another process, while the store stalled")
        self.disconnected_references = [item for item in self.disconnected_references if item not in affected]
        self.counts["store failures that proxies logged"] += len(failures)

    def add_lookup_object(self, source: Source, data: Json) -> None:
        if data["status"] != "queued":
            state = sys.intern(data["status"])
            for item in data.get("items") or [data]:
                self.reports.add(Report(source, data["id"], state, item.get("clientRef"), item.get("waspyId")))


class Attempt(NamedTuple):
    at_ms: int
    api_key: str
    reference: str | None
    status: int | None


class SandboxRecord:
    """The sandbox's report, in about a third of the memory that its JSON objects would take."""

    def __init__(self) -> None:
        self.attempts: list[Attempt] = []
        self.delivered_ids: dict[str, tuple[str, ...]] = {}
        """Waspy's id of each delivery of a message, in the order of first deliveries."""
        self.error_statuses: dict[str, set[int]] = defaultdict(set)
        self.fault_count = 0

    async def load(self, sandbox: Sandbox) -> None:
        json.loads((await sandbox.client.get("/sandbox/report?deliveries&log")).body, object_hook=self._add_object)

    def _add_object(self, item: Json) -> None:
        reference = item.get("client_ref")
        if "method" in item:
            self.attempts.append(Attempt(item["at_ms"], sys.intern(item["key"]), reference, item["status"]))
            if reference and (item["status"] or 0) >= 400:
                self.error_statuses[reference].add(item["status"])
        elif reference:
            self.delivered_ids[reference] = (*self.delivered_ids.get(reference, ()), item["id"])
        elif "faults" in item:
            self.fault_count = item["faults"]
