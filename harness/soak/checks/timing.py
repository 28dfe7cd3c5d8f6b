"""Checks when the attempts reached the sandbox: within the rate limit, and inside the send window."""

import bisect
from collections.abc import Iterator

from ...report import Check
from ..deployment import UPSTREAM_TIMEOUT, WINDOW, Deployment
from ..evidence import SandboxRecord
from ..poller import EXTERNAL_KEY
from .violations import Violation, check_coverage, check_zero

# The uncertainty of converting the sandbox's clock to Unix time, in seconds.
CLOCK_TOLERANCE = 0.05


def check_limit(record: SandboxRecord, deployment: Deployment) -> Iterator[Check]:
    """Checks the window that starts at each attempt, except from one before an unshared interval until two after."""
    times = [attempt.at_ms for attempt in record.attempts if attempt.api_key != EXTERNAL_KEY]
    is_checked = bytearray(b"\x01") * len(times)
    for begin, end in deployment.unshared_intervals:
        first, last = (bisect.bisect_left(times, edge * 1000) for edge in (begin - WINDOW, end + 2 * WINDOW))
        is_checked[first:last] = bytes(last - first)
    counts = (bisect.bisect_left(times, at + WINDOW * 1000) - index for index, at in enumerate(times))
    busiest, busiest_at = max(
        ((count, at) for count, at, checked in zip(counts, times, is_checked, strict=True) if checked), default=(0, 0)
    )
    print(f"The busiest window began at {busiest_at / 1000} s")
    yield Check(Violation.OVER_LIMIT, f"{busiest:,}, {deployment.limit:,}", busiest <= deployment.limit)
    share = sum(is_checked) / len(times)
    yield Check("Windows checked against the limit", f"{share:.0%}", share > 0)


def check_send_window(record: SandboxRecord, deployment: Deployment) -> Iterator[Check]:
    """An attempt that started in the window may arrive `UPSTREAM_TIMEOUT` later, or that long after a freeze."""
    references = deployment.evidence.windowed_references

    def is_outside(at: float) -> bool:
        unix_time, schedule = deployment.sandbox_started_at + at, deployment.send_window
        lateness = min(schedule.get_seconds_since_open(unix_time + offset) for offset in (0, CLOCK_TOLERANCE))
        was_frozen = any(
            begin <= at - lateness + UPSTREAM_TIMEOUT and begin <= at <= end + UPSTREAM_TIMEOUT
            for begin, end in deployment.frozen_intervals
        )
        return lateness > UPSTREAM_TIMEOUT and not was_frozen

    times = [attempt.at_ms / 1000 for attempt in record.attempts if attempt.reference in references]
    outside = list(filter(is_outside, times))
    if outside:
        print(f"{Violation.OUTSIDE_SEND_WINDOW}: from {outside[0]} s to {outside[-1]} s")
    yield check_coverage("Attempts with a send window", len(times))
    yield check_zero(Violation.OUTSIDE_SEND_WINDOW, len(outside))
