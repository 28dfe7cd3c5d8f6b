"""The schedule of one template's send window, which opens and closes by the clock in alternate minutes."""

import math
import time
from datetime import datetime, timedelta, timezone

from ..client import Json

WINDOWED_TEMPLATE = "evening_offer"
# It has no daylight saving time, and its offset is no whole number of hours.
TIME_ZONE_NAME, TIME_ZONE = "Asia/Kolkata", timezone(timedelta(hours=5, minutes=30))
PERIOD, OPEN_SECONDS = 120, 60
# The next window is set this long after one has closed, so both are closed whenever a replica reloads.
RELOAD_DELAY = 10


class SendWindowSchedule:
    """Times are Unix times."""

    def __init__(self) -> None:
        self._first_opening = math.ceil((time.time() + 30) / 60) * 60
        self._final_opening = math.inf

    def open_permanently(self) -> None:
        self._final_opening = time.time()

    def build_template_settings(self) -> Json:
        if self._final_opening < math.inf:
            start, end = self._final_opening - 3600, self._final_opening + 3600
        else:
            index = math.ceil((time.time() - self._first_opening - OPEN_SECONDS - RELOAD_DELAY) / PERIOD)
            start = self._first_opening + max(index, 0) * PERIOD
            end = start + OPEN_SECONDS
        window = "-".join(f"{datetime.fromtimestamp(edge, TIME_ZONE):%H:%M}" for edge in (start, end))
        return {"name": WINDOWED_TEMPLATE, "send_window": window, "time_zone": TIME_ZONE_NAME}

    def get_seconds_since_open(self, at: float) -> float:
        """Returns 0 if the window is open at `at`, and infinity if it has never been."""
        if at >= self._final_opening:
            return 0
        if at < self._first_opening:
            return math.inf
        return max((at - self._first_opening) % PERIOD - OPEN_SECONDS, 0)
