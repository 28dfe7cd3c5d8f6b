"""One proxy across its restarts, and the conditions of each of its processes on which guarantees depend."""

import json
import math
import signal
import time
from dataclasses import dataclass, field
from datetime import datetime

from ..client import Json
from ..launcher import Proxy

# A proxy logs a stalled store this long after the stall began.
STORE_STALL_TIMEOUT = 2


def parse_log_time(line: str) -> float:
    return datetime.fromisoformat(json.loads(line)["time"]).timestamp()


@dataclass(eq=False)
class ProcessState:
    """One process of a proxy. Times are those of `time.monotonic`."""

    initial_descriptors: int
    is_upgraded: bool
    has_descriptor_limit: bool = False
    """If so, a connection may wait in the listen queue for longer than its client does."""
    idle_descriptors: int = 0
    is_stopping: bool = False
    is_killed: bool = False
    exited_as_expected: bool = False
    responsive_since: float = field(default_factory=time.monotonic)
    """When it started or was last resumed. Infinite while it is frozen."""
    storing_since: float = math.inf
    """When it gave its first receipt after the store's last failure. Infinite until then."""
    megabytes: list[float] = field(default_factory=list)

    def is_responsive_since(self, start: float) -> bool:
        return self.responsive_since <= start and not self.has_descriptor_limit

    def is_healthy_since(self, start: float) -> bool:
        return self.is_responsive_since(start) and self.storing_since <= start


class Replica:
    def __init__(self, proxy: Proxy) -> None:
        self.proxy = proxy
        # A connection costs more CPU than a request, and a throttled proxy responds in bursts.
        proxy.client.max_idle_count = 1024
        self.process_states = [ProcessState(proxy.count_descriptors(), is_upgraded=False)]
        self.settings: Json = {}
        """What was last written to the settings file, from the upgrade on."""

    @property
    def process_state(self) -> ProcessState:
        return self.process_states[-1]

    @property
    def is_available(self) -> bool:
        return not self.process_state.is_stopping and self.process_state.responsive_since < math.inf

    async def stop(self, stop_signal: signal.Signals) -> None:
        state = self.process_state
        state.is_stopping, state.is_killed = True, stop_signal == signal.SIGKILL
        state.exited_as_expected = await self.proxy.stop(stop_signal) == (-stop_signal if state.is_killed else 0)
        self.proxy.client.close()

    async def start(self, settings: Json, has_descriptor_limit: bool = False) -> None:
        self._write_settings(settings)
        wrapper = ["prlimit", "--nofile=512"] if has_descriptor_limit else []
        self.proxy.command = [*wrapper, *self.proxy.invocation]
        await self.proxy.start()
        self.process_states.append(ProcessState(self.proxy.count_descriptors(), True, has_descriptor_limit))

    def reload(self, settings: Json) -> None:
        """Does nothing if `settings` are unchanged, or if no upgraded process is running."""
        if settings != self.settings and self.process_state.is_upgraded and not self.process_state.is_stopping:
            self._write_settings(settings)
            self.proxy.process.send_signal(signal.SIGHUP)

    def read_store_failures(self) -> list[tuple[float, float]]:
        """Returns the intervals, in Unix time, in which its log says that the store failed, as it may under load."""
        intervals, began_at = [], None
        with self.proxy.log.open() as log:
            for line in log:
                if began_at is None and "the outbox's store is failing" in line:
                    began_at = parse_log_time(line) - STORE_STALL_TIMEOUT
                elif began_at is not None and ("store works again" in line or '"message":"ready' in line):
                    intervals.append((began_at, parse_log_time(line)))
                    began_at = None
        return intervals if began_at is None else [*intervals, (began_at, time.time())]

    def _write_settings(self, settings: Json) -> None:
        self.settings = settings
        self.proxy.write_settings(settings)
