"""The names of the checks that `--seed-faults` must fail, and the two common forms of a check."""

from enum import StrEnum

from ...report import Check


class Violation(StrEnum):
    DOUBLED = "Doubled"
    NOT_DELIVERED = "Lost: accepted or `sent`, but not delivered"
    LOST_AFTER_DISCONNECT = "Lost after a disconnect"
    LOST_FROM_OUTBOX = "Lost: expired, cancelled or `unknown` without cause"
    LOST_TO_REJECTION = "Lost: backlogs that an account-wide rejection ended"
    NO_FINAL_STATE = "Receipts without a final state"
    DELIVERED = "Reported as not sent, but delivered"
    WRONG_RESPONSE = "Misreported in responses"
    WRONG_LOOKUP = "Misreported in lookups"
    WRONG_CALLBACK = "Misreported in callbacks"
    WRONG_LIST_ROW = "Misreported in `outbox list`"
    MISSING_CALLBACK = "Missing callbacks"
    OUT_OF_ORDER = "Out of order for one recipient"
    STALE_POLL = "Stale polls"
    OVER_LIMIT = "Busiest window, and the limit"
    OUTSIDE_SEND_WINDOW = "Attempts outside the send window"
    MEMORY_GROWTH = "Memory, third and last quarter, MB"
    STORE_GROWTH = "Store, third and last quarter, MB"


def check_zero(name: str, count: int) -> Check:
    return Check(name, f"{count:,}", count == 0)


def check_coverage(name: str, count: int) -> Check:
    """A run in which this never happened has not tested it."""
    return Check(name, f"{count:,}", count > 0)
