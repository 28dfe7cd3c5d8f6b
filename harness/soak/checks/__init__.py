"""The checks at the end of a run."""

from collections.abc import Iterator

from ...report import Check
from ..evidence import SandboxRecord
from ..monitor import Monitor
from .deliveries import DeliveryChecker
from .resources import check_resources
from .timing import check_limit, check_send_window
from .violations import Violation, check_coverage, check_zero


def run_checks(record: SandboxRecord, monitor: Monitor) -> Iterator[Check]:
    deployment, evidence = monitor.deployment, monitor.evidence
    yield Check("Messages", f"{len(evidence.outcomes):,}", len(evidence.outcomes) >= deployment.options.messages)
    yield from DeliveryChecker(evidence, record).run_checks()
    for event in ("poison messages", "failed callbacks", "polls"):
        yield check_coverage(event.capitalize(), evidence.counts[event])
    yield check_zero(Violation.STALE_POLL, evidence.counts["stale polls"])
    yield from check_limit(record, deployment)
    yield from check_send_window(record, deployment)
    if +evidence.bad_responses:
        print(f"Bad responses: {dict(+evidence.bad_responses)}")
    yield check_zero("Bad or missing responses", evidence.bad_responses.total())
    yield from check_resources(monitor)
