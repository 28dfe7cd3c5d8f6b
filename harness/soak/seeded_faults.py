"""`--seed-faults`: one fault for each `Violation`, to show that its check can fail.

Most are seeded in the running system, by wrong settings or by a relay that falsifies Waspy's responses to the proxy.
The others, which would need a defective proxy or a long run, are seeded in the evidence.
"""

import asyncio
import json
import random
import re
import uuid
from collections.abc import Iterable, Iterator

from ..client import Json, build_request
from ..report import Check
from ..waspy import CHANNELS
from .app_client import WASPY_ID
from .checks.resources import MIN_SAMPLE_COUNT
from .checks.violations import Violation
from .deployment import SALE_TEMPLATES, Deployment
from .evidence import RECEIPT_PREFIX, SandboxRecord
from .faults import FaultInjector
from .monitor import Monitor
from .send_window import WINDOWED_TEMPLATE

FALSIFICATION_RATE = 0.2


def build_response(status: int, body: Json) -> bytes:
    payload = json.dumps(body, separators=(",", ":")).encode()
    head = f"HTTP/1.1 {status} Seeded\r\ncontent-type: application/json\r\ncontent-length: {len(payload)}\r\n\r\n"
    return head.encode() + payload


def falsify_response(response: bytes) -> bytes:
    if random.random() >= FALSIFICATION_RATE:
        return response
    if b'"results"' in response:
        # The proxy repeats a batch after a 429.
        return build_response(429, {"error": {"code": "RATE_LIMITED"}})
    if b'"version"' in response:
        return build_response(200, {"data": {"version": 0}})
    if response.startswith(b"HTTP/1.1 503"):
        return build_response(202, {"data": {"id": str(uuid.uuid4())}})
    if response.startswith(b"HTTP/1.1 202") and random.random() < 0.2:
        return build_response(400, {"error": {"code": "INVALID_PHONE"}})
    return re.sub(WASPY_ID, b'"id":"%s"' % str(uuid.uuid4()).encode(), response)


def misconfigure(settings: Json) -> Json:
    """Drops the messages of clients that disconnect, lets stored ones expire, and removes the send window."""
    templates = [template for template in settings["templates"] if template["name"] != WINDOWED_TEMPLATE]
    templates += [{"name": name, "expires": "2s"} for name in SALE_TEMPLATES[:4]]
    cron, *other_callers = settings["callers"]
    return {**settings, "templates": templates, "callers": [{**cron, "outbox_after": "never"}, *other_callers]}


def seed_before_traffic(faults: FaultInjector) -> None:
    faults.deployment.corrupter.edit_response = falsify_response
    faults.deployment.edit_settings = misconfigure
    # A rejection with this code is final at once.
    faults.rejection_code = "INVALID_PHONE"


async def exceed_limit(deployment: Deployment) -> None:
    data = build_request("GET", CHANNELS, headers={"X-Sandbox-Fault": "ok"})
    await asyncio.gather(*(deployment.sandbox.client.exchange(data) for _ in range(deployment.limit + 1)))


def seed_in_evidence(record: SandboxRecord, monitor: Monitor) -> None:
    evidence = monitor.evidence
    evidence.pending_callbacks.add(evidence.acknowledged_callbacks.pop())
    reference, (kind, *_) = next(iter(evidence.outcomes.items()))
    evidence.outcomes[reference] = (kind, f"{RECEIPT_PREFIX}{uuid.uuid4()}")
    next(run for run in evidence.ordered_references if all(item in record.delivered_ids for item in run)).reverse()

    # A full run at a constant throughput, in which usage triples.
    indexes = range(MIN_SAMPLE_COUNT)
    monitor.message_counts = [1000 * index for index in indexes]
    for sizes in (monitor.store_sizes, *(replica.process_state.megabytes for replica in monitor.deployment.replicas)):
        sizes[:] = [sizes[-1] * (1 + 2 * index / len(indexes)) for index in indexes]


def check_detection(checks: Iterable[Check]) -> Iterator[Check]:
    """Each result passes if its check has failed."""
    by_name = {check.name: check for check in checks}
    for check in (by_name[violation] for violation in Violation):
        yield Check(check.name, f"{'missed' if check.passed else 'caught'}: {check.measured}", not check.passed)
