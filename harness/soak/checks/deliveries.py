"""Compares what the apps were told about each message with the sandbox's record."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ...report import Check
from ..evidence import MAY_BE_DELIVERED, RECEIPT_PREFIX, Evidence, Kind, Report, SandboxRecord, Source
from .violations import Violation, check_coverage, check_zero

MAX_EXAMPLE_COUNT = 5
# Fewer identical rejections than this may become final, because they do not open the circuit breaker.
BREAKER_THRESHOLD = 5
UNDELIVERED_STATES = ("rejected", "expired", "cancelled")
MISREPORTS = {
    Source.RESPONSE: Violation.WRONG_RESPONSE,
    Source.LOOKUP: Violation.WRONG_LOOKUP,
    Source.CALLBACK: Violation.WRONG_CALLBACK,
    Source.LIST: Violation.WRONG_LIST_ROW,
}


def get_allowed_deliveries(kind: str, outcomes: Sequence[str]) -> range:
    """Returns the valid delivery counts of a message whose requests had `outcomes`.

    For example, `unknown` allows 0 or 1, and `unknown` followed by `accepted` exactly 1.
    """
    min_count = sum(outcome in ("accepted", "sent") for outcome in outcomes)
    max_count = min_count + sum(outcome in MAY_BE_DELIVERED for outcome in outcomes)
    if kind == Kind.INTENTIONAL_REPEAT:
        return range(min_count, max_count + 1)
    return range(min(min_count, 1), min(max_count, 1) + 1)


class DeliveryChecker:
    def __init__(self, evidence: Evidence, record: SandboxRecord) -> None:
        self.evidence, self.record = evidence, record
        # On a slow machine, a request can be purged between two listings.
        callbacks = (report for report in evidence.reports if report.source is Source.CALLBACK)
        self.states = {report.request_id: report.state for report in callbacks} | evidence.listed_states
        self.receipt_references: dict[str, str] = {}
        """The reference of each single message that got a receipt, by the receipt's id."""
        self.final_outcomes: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.unprotected_doubles: Counter[str] = Counter()
        self.examples: list[tuple[str, str, object]] = []

    def run_checks(self) -> Iterator[Check]:
        evidence, delivered_count = self.evidence, len(self.record.delivered_ids)
        for reference, (kind, *responses) in evidence.outcomes.items():
            self._check_message(reference, kind, responses)
        for report in evidence.reports:
            self.counts[report.source] += 1
            if not self._is_report_true(report):
                self._add_violation(MISREPORTS[report.source], report.reference or "", report)
        self._check_losses()
        self._check_rejected_backlogs()
        self._check_order()
        self._print_examples()

        yield Check("Delivered", f"{delivered_count:,}", delivered_count > len(evidence.outcomes) / 2)
        yield check_coverage("Stored requests", len(self.states))
        yield check_coverage("Disconnects without a retry", len(evidence.disconnected_references))
        protected_retries = evidence.retried_references - evidence.unprotected_retries.keys()
        yield check_coverage("Disconnects with a retry", len(protected_retries))
        yield check_coverage("Delivered after an account-wide rejection", self.counts["recovered"])
        for source in (Source.LOOKUP, Source.CALLBACK):
            yield check_coverage(f"Final states in {source}", self.counts[source])
        for violation in (
            Violation.DOUBLED,
            Violation.NOT_DELIVERED,
            Violation.LOST_AFTER_DISCONNECT,
            Violation.LOST_FROM_OUTBOX,
            Violation.LOST_TO_REJECTION,
            Violation.NO_FINAL_STATE,
            Violation.DELIVERED,
            *MISREPORTS.values(),
            Violation.OUT_OF_ORDER,
        ):
            yield check_zero(violation, self.counts[violation])
        yield check_zero(Violation.MISSING_CALLBACK, len(evidence.pending_callbacks))
        yield Check(
            "Keyless retries without a guarantee; of those, doubled",
            f"{len(evidence.unprotected_retries):,}; {self.unprotected_doubles.total():,}",
        )

    def _resolve_outcome(self, response: str) -> str:
        """Replaces a receipt with its final state."""
        if response.startswith(RECEIPT_PREFIX):
            return self.states.get(response.removeprefix(RECEIPT_PREFIX), "queued")
        return response

    def _check_message(self, reference: str, kind: str, responses: Sequence[str]) -> None:
        count = len(self.record.delivered_ids.get(reference, ()))
        if count == 1 and responses == ["accepted"]:
            self.final_outcomes["accepted"] += 1
            return
        outcomes = [self._resolve_outcome(response) for response in responses]
        self.final_outcomes[outcomes[-1]] += 1
        for response in responses if kind != Kind.BATCH_ITEM else []:
            if response.startswith(RECEIPT_PREFIX):
                self.receipt_references[response.removeprefix(RECEIPT_PREFIX)] = reference
        allowed = get_allowed_deliveries(kind, outcomes)
        if "queued" in outcomes and kind != Kind.POISON:
            self._add_violation(Violation.NO_FINAL_STATE, reference)
        elif count < allowed.start:
            self._add_violation(Violation.NOT_DELIVERED, reference)
        elif count == 2 and reference in self.evidence.unprotected_retries:
            self.unprotected_doubles[self.evidence.unprotected_retries[reference]] += 1
        elif count not in allowed:
            self._add_violation(Violation.DOUBLED if count > 1 else Violation.DELIVERED, reference)
        elif "rejected" in responses and kind != Kind.BATCH_ITEM and not self._was_rejected(reference):
            self._add_violation(Violation.WRONG_RESPONSE, reference)

    def _was_rejected(self, reference: str) -> bool:
        statuses = self.record.error_statuses.get(reference, ())
        return any(status < 500 and status not in (409, 429) for status in statuses)

    def _is_report_true(self, report: Report) -> bool:
        reference = report.reference or self.receipt_references.get(report.request_id)
        kind, *responses = self.evidence.outcomes.get(reference or "", (Kind.BATCH_ITEM,))
        # A retry requeues a request that has ended undelivered, or is sent as a new one.
        may_be_superseded = len(responses) > 1 and report.state != "sent"
        if self.states.get(report.request_id, report.state) != report.state and not may_be_superseded:
            return False
        if reference is None:
            return True
        if self.receipt_references.get(report.request_id, reference) != reference:
            return False
        delivered_ids = self.record.delivered_ids.get(reference, ())
        if report.state == "sent":
            return report.waspy_id in delivered_ids if report.waspy_id else bool(delivered_ids)
        if report.state == "rejected" and kind != Kind.BATCH_ITEM and not self._was_rejected(reference):
            return False
        return report.state not in UNDELIVERED_STATES or not delivered_ids or may_be_superseded

    def _check_losses(self) -> None:
        """A message may stay undelivered if Waspy rejects it, or replays a 500 under its idempotency key."""

        def is_lost(reference: str) -> bool:
            has_500 = 500 in self.record.error_statuses.get(reference, ())
            return not (reference in self.record.delivered_ids or has_500 or self._was_rejected(reference))

        for reference in filter(is_lost, self.evidence.disconnected_references):
            self._add_violation(Violation.LOST_AFTER_DISCONNECT, reference)
        for report in self.evidence.reports:
            if report.source is Source.LIST and report.state != "sent" and report.reference:
                kind, *_ = self.evidence.outcomes.get(report.reference, (None,))
                # A batch cannot be retried, and the sandbox's log does not name its items.
                is_batch_loss = kind == Kind.BATCH_ITEM and report.state in ("expired", "cancelled")
                if (kind == Kind.ORDINARY or is_batch_loss) and is_lost(report.reference):
                    self._add_violation(Violation.LOST_FROM_OUTBOX, report.reference, report)

    def _check_rejected_backlogs(self) -> None:
        for references in self.evidence.rejected_backlogs:
            responses = {reference: self.evidence.outcomes[reference][1] for reference in references}
            stored = [reference for reference in references if responses[reference].startswith(RECEIPT_PREFIX)]
            rejected = [reference for reference in stored if self._resolve_outcome(responses[reference]) == "rejected"]
            if len(rejected) >= BREAKER_THRESHOLD:
                self._add_violation(Violation.LOST_TO_REJECTION, rejected[0], f"{len(rejected)} of {len(stored)}")
            delivered = filter(self.record.delivered_ids.__contains__, stored)
            self.counts["recovered"] += sum(map(self._was_rejected, delivered))

    def _check_order(self) -> None:
        ordered = {reference for references in self.evidence.ordered_references for reference in references}
        indexes = {
            reference: index for index, reference in enumerate(self.record.delivered_ids) if reference in ordered
        }
        for references in self.evidence.ordered_references:
            sequence = [indexes[reference] for reference in references if reference in indexes]
            if sequence != sorted(sequence):
                self._add_violation(Violation.OUT_OF_ORDER, references[0], references)

    def _add_violation(self, violation: Violation, reference: str, detail: object = "") -> None:
        self.counts[violation] += 1
        if self.counts[violation] <= MAX_EXAMPLE_COUNT:
            self.examples.append((violation, reference, detail))

    def _print_examples(self) -> None:
        print(f"Final outcomes: {dict(self.final_outcomes)}")
        for reason, count in Counter(self.evidence.unprotected_retries.values()).items():
            print(f"Keyless retries {reason}: {count}, of which {self.unprotected_doubles[reason]} doubled")
        attempts: dict[str | None, list[str]] = {reference: [] for _, reference, _ in self.examples}
        for attempt in self.record.attempts if attempts else []:
            if attempt.reference in attempts:
                attempts[attempt.reference].append(f"{attempt.status} at {attempt.at_ms / 1000} s")
        for violation, reference, detail in self.examples:
            kind, *responses = self.evidence.outcomes.get(reference, ("unknown kind",))
            print(f"{violation}: clientRef {reference} ({kind}) {detail}")
            print(f"  responses {responses} -> {[self._resolve_outcome(response) for response in responses]}")
            print(f"  attempts {attempts[reference][:12]}; deliveries {self.record.delivered_ids.get(reference, ())}")
        for request_id in sorted(self.evidence.pending_callbacks)[:MAX_EXAMPLE_COUNT]:
            print(f"{Violation.MISSING_CALLBACK}: {request_id}, {self.states.get(request_id)}")
