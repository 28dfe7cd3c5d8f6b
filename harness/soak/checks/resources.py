"""Checks that memory, the store and the descriptor count do not grow."""

from collections.abc import Iterator, Sequence
from statistics import median

from ...report import Check
from ..deployment import KEEP, get_max_idle_descriptors
from ..monitor import SAMPLE_INTERVAL, Monitor
from .violations import Violation, check_zero

MIN_SAMPLE_COUNT = 240
"""With fewer samples, memory and the store are still warming up."""
MAX_GROWTH = 1.15


def get_peak_throughput(message_counts: Sequence[int]) -> int:
    """Returns the most messages in any `KEEP` seconds, to which the store's size is proportional."""
    span = KEEP // SAMPLE_INTERVAL
    return max((last - first for first, last in zip(message_counts, message_counts[span:], strict=False)), default=1)


def check_no_growth(name: str, megabytes: Sequence[float], monitor: Monitor) -> Check:
    """Compares the medians of the third and the last quarter, which differ by `MAX_GROWTH` if a leak doubles usage.

    If the machine became faster, usage may also grow in proportion to the peak throughput.
    """
    quarter, eighth = max(len(megabytes) // 4, 1), max(len(megabytes) // 8, 1)
    eighths = [round(median(megabytes[at : at + eighth])) for at in range(0, len(megabytes), eighth)]
    early, late = median(megabytes[-2 * quarter :][:quarter]), median(megabytes[-quarter:])
    if len(megabytes) < MIN_SAMPLE_COUNT:
        return Check(name, f"{early:.0f}, {late:.0f} (too short to check)", monitor.deployment.options.quick)
    peaks = [get_peak_throughput(monitor.message_counts[: -(quarter * halves // 2)]) for halves in (1, 3)]
    speedup = peaks[0] / max(peaks[1], 1)
    print(f"{name}: {eighths} by eighths; peak throughput grew by a factor of {speedup:.2f}")
    return Check(name, f"{early:.0f}, {late:.0f}", late <= early * MAX_GROWTH * speedup)


def check_resources(monitor: Monitor) -> Iterator[Check]:
    replicas = monitor.deployment.replicas
    states = [state for replica in replicas for state in replica.process_states]
    yield check_zero("Unexpected exits", sum(not state.exited_as_expected for state in states))
    last_states = [replica.process_state for replica in replicas]
    # The replicas' memory is summed, because leadership moves between them.
    latest_first = zip(*(reversed(state.megabytes) for state in last_states), strict=False)
    memory_sizes = [sum(samples) for samples in latest_first][::-1] or [0]
    yield check_no_growth(Violation.MEMORY_GROWTH, memory_sizes, monitor)
    yield check_no_growth(Violation.STORE_GROWTH, monitor.store_sizes, monitor)
    worst = max(last_states, key=lambda state: state.idle_descriptors - state.initial_descriptors)
    passed = worst.idle_descriptors <= get_max_idle_descriptors(worst)
    yield Check("Descriptors, initial and final", f"{worst.initial_descriptors}, {worst.idle_descriptors}", passed)
