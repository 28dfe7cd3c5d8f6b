"""Reads beside a campaign, chat and login codes: the proxy with and without `cache`, direct calls, and nginx.

Each pair of a peer and a workload has its own fixture, and all run concurrently.
"""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from .client import Json, build_request
from .fixture import Fixture, Result, get_waits, run_scenario
from .options import Options
from .processes import run_in_parallel
from .replicas import start_redis
from .report import PROXY_NAME, Table, get_p95
from .waits import CLIENT_TIMEOUT, send_directly
from .waspy import LIMIT, MESSAGES, WINDOW

LISTS = [f"/api/v2/{name}" for name in ("templates", "channels", "contacts", "conversations")]
CACHE_TTL = 30
CAMPAIGN_START, CAMPAIGN_WINDOW_COUNT, CAMPAIGN_CONCURRENCY = 30, 3, 100
DURATION = CAMPAIGN_START + CAMPAIGN_WINDOW_COUNT * WINDOW
REPLY_RATE, LOGIN_CODE_RATE, NGINX_CHAT_RATE = 20, 6, 30
CACHED_PROXY_NAME = f"{PROXY_NAME}, cache"

FAILED_READS = "Reads that fail, %"
STALE_READS = "Stale responses, %"
READ_RATE = "Reads served a minute"
READ_WAIT = "Reads: p95 wait, s"
REPLY_WAIT = "Replies: p95 wait, s"
LOGIN_CODE_WAIT = "Slowest login code, s"
CAMPAIGN_RATE = "Campaign, messages a minute"

Exchange = Callable[[bytes], Awaitable[Result]]
"""Sends one request through a peer, without a timeout."""


class Read(NamedTuple):
    started_at: float
    ended_at: float
    result: Result


class Apps:
    """The clients of one fixture. nginx's zones require an API key for each kind."""

    def __init__(self, fixture: Fixture, exchange: Exchange) -> None:
        self.fixture, self.exchange = fixture, exchange
        self.reads: list[Read] = []
        self.campaign_times: list[float] = []

    async def send_with_timeout(self, data: bytes) -> Result:
        try:
            return await asyncio.wait_for(self.exchange(data), CLIENT_TIMEOUT / self.fixture.speed)
        except TimeoutError:
            return Result(None, math.inf)

    async def send_urgent_message(self, template: str | None = None) -> Result:
        message = self.fixture.build_message(template)
        return await self.send_with_timeout(build_request("POST", MESSAGES, message, "wspy_chat"))

    async def send_campaign_message(self) -> Result:
        result = await self.exchange(
            build_request("POST", MESSAGES, self.fixture.build_message("sale"), "wspy_campaign")
        )
        if not result.failed and not result.is_receipt:
            self.campaign_times.append(self.fixture.now())
        return result

    async def send_read(self, target: str) -> Result:
        started_at, headers = self.fixture.now(), {"X-Request-Id": str(next(self.fixture.numbers))}
        result = await self.send_with_timeout(build_request("GET", target, key="wspy_crm", headers=headers))
        self.reads.append(Read(started_at, self.fixture.now(), result))
        return result

    async def poll_list(self) -> Result:
        return await self.send_read(self.fixture.random.choice(LISTS))

    async def look_up_contact(self) -> Result:
        return await self.send_read(f"/api/v2/contacts?search={next(self.fixture.numbers)}")

    async def sync_contacts(self) -> None:
        """Reads one page after another, and repeats a page that fails."""
        page, end = 1, self.fixture.now() + DURATION
        while self.fixture.now() < end:
            if (await self.send_read(f"/api/v2/contacts?pageSize=100&page={page}")).failed:
                await self.fixture.sleep(1)
            else:
                page += 1


class Workload(NamedTuple):
    poll_rate: int = 0
    lookup_rate: int = 0
    has_sync: bool = False
    reads_before_reply: bool = False
    replica_count: int = 1


WORKLOADS = {
    "70 polls a minute": Workload(poll_rate=70),
    "300 polls a minute": Workload(poll_rate=300),
    "A sync, page after page": Workload(has_sync=True),
    "50 distinct lookups a minute": Workload(lookup_rate=50),
    "A read before each reply": Workload(reads_before_reply=True),
    "300 polls a minute over 3 replicas": Workload(poll_rate=300, replica_count=3),
}


async def start_proxies(fixture: Fixture, workload: Workload, has_cache: bool) -> Exchange:
    """Each request goes to a random replica."""
    settings: Json = (await start_redis(fixture))[1] if workload.replica_count > 1 else {}
    if has_cache:
        settings["cache"] = [{"route": f"GET {path}", "ttl": fixture.format_duration(CACHE_TTL)} for path in LISTS]
    proxies = [await fixture.start_proxy(**settings) for _ in range(workload.replica_count)]
    return lambda data: fixture.send_request(fixture.random.choice(proxies), data)


async def create_direct_exchange(fixture: Fixture, workload: Workload) -> Exchange:
    return partial(send_directly, fixture)


async def start_nginx(fixture: Fixture, workload: Workload, has_cache: bool) -> Exchange:
    """The rates are tuned to `workload`: reads get what they need, up to half of what chat leaves."""
    available_rate = LIMIT - 1 - NGINX_CHAT_RATE
    if has_cache and workload.poll_rate:
        read_rate = len(LISTS) * WINDOW // CACHE_TTL + 1
    else:
        read_rate = NGINX_CHAT_RATE if workload.reads_before_reply else available_rate // 2
    rates = {"chat": NGINX_CHAT_RATE, "reads": read_rate, "campaign": available_rate - read_rate}
    server = await fixture.launcher.start_nginx(
        "nginx-polling.conf",
        upstream=fixture.sandbox.port,
        limit_port=fixture.launcher.reserve_port(),
        cache="responses" if has_cache else "off",
        ttl=math.ceil(CACHE_TTL / fixture.speed),
        read_burst=4 + read_rate * (CLIENT_TIMEOUT - 1) // WINDOW,
        **{zone: rate * fixture.speed for zone, rate in rates.items()},
    )
    return partial(fixture.send_request, server)


PEERS: dict[str, Callable[[Fixture, Workload], Awaitable[Exchange]]] = {
    PROXY_NAME: partial(start_proxies, has_cache=False),
    CACHED_PROXY_NAME: partial(start_proxies, has_cache=True),
    "direct, retrying": create_direct_exchange,
    "nginx, limit_req": partial(start_nginx, has_cache=False),
    "nginx, proxy_cache": partial(start_nginx, has_cache=True),
}


def count_stale_reads(reads: Sequence[Read]) -> int:
    """Counts the responses whose requestId another client had received before their request started."""
    first_received_at: dict[str, float] = {}
    stale_count = 0
    for started_at, ended_at, result in sorted(reads, key=lambda read: read.ended_at):
        if result.response and not result.failed:
            request_id = result.response.json()["meta"]["requestId"]
            stale_count += first_received_at.setdefault(request_id, ended_at) < started_at
    return stale_count


async def measure_workload(fixture: Fixture, workload: Workload, peer: str) -> dict[str, float]:
    apps = Apps(fixture, await PEERS[peer](fixture, workload))
    campaign_start = fixture.now() + CAMPAIGN_START

    async def send_reply() -> Result:
        if workload.reads_before_reply:
            await apps.look_up_contact()
        return await apps.send_urgent_message()

    async def start_campaign() -> None:
        await fixture.sleep(CAMPAIGN_START)
        fixture.start_campaign(CAMPAIGN_CONCURRENCY, apps.send_campaign_message)

    replies, login_codes, *_ = await asyncio.gather(
        fixture.send_at_random(REPLY_RATE, DURATION, send_reply),
        fixture.send_at_random(LOGIN_CODE_RATE, DURATION, partial(apps.send_urgent_message, "login_code")),
        fixture.send_at_random(workload.poll_rate, DURATION, apps.poll_list),
        fixture.send_at_random(workload.lookup_rate, DURATION, apps.look_up_contact),
        apps.sync_contacts() if workload.has_sync else asyncio.sleep(0),
        start_campaign(),
    )
    results = [read.result for read in apps.reads]
    served_count = sum(not read.result.failed and read.started_at >= campaign_start for read in apps.reads)
    campaign_count = sum(time < campaign_start + CAMPAIGN_WINDOW_COUNT * WINDOW for time in apps.campaign_times)
    return {
        FAILED_READS: 100 * sum(result.failed for result in results) / len(results),
        STALE_READS: 100 * count_stale_reads(apps.reads) / len(results),
        READ_RATE: served_count / CAMPAIGN_WINDOW_COUNT,
        READ_WAIT: get_p95(get_waits(results)),
        REPLY_WAIT: get_p95(get_waits(replies)),
        LOGIN_CODE_WAIT: max(get_waits(login_codes)),
        CAMPAIGN_RATE: campaign_count / CAMPAIGN_WINDOW_COUNT,
    }


def get_bounds(workload: Workload, peer: str) -> dict[str, tuple[float, float]]:
    """The minimum and the maximum of each metric that has a requirement."""
    if peer not in (PROXY_NAME, CACHED_PROXY_NAME):
        return {}
    bounds: dict[str, tuple[float, float]] = {REPLY_WAIT: (0, 1), LOGIN_CODE_WAIT: (0, 3)}
    if peer == PROXY_NAME:
        bounds[STALE_READS] = (0, 0)
    if workload.poll_rate and workload.replica_count == 1:
        bounds |= {FAILED_READS: (0, 0), CAMPAIGN_RATE: (35 if peer == PROXY_NAME else 75, math.inf)}
    if workload.reads_before_reply:
        bounds[READ_WAIT] = (0, 1)
    return bounds


async def run_with_every_peer(options: Options, workload: Workload) -> list[tuple[str, dict[str, float]]]:
    """A cache applies only to polls, and only the proxy has replicas."""

    async def run_with_peer(peer: str, fixture: Fixture) -> tuple[str, dict[str, float]]:
        return peer, await measure_workload(fixture, workload, peer)

    peers = [peer for peer in PEERS if workload.poll_rate or "cache" not in peer]
    peers = [peer for peer in peers if workload.replica_count == 1 or peer.startswith(PROXY_NAME)]
    runs = itertools.product(peers, range(options.rounds))
    return await asyncio.gather(
        *(run_scenario(options, str(seed), partial(run_with_peer, peer)) for peer, seed in runs)
    )


async def run(options: Options) -> bool:
    """Returns whether every run of the proxy is within its bounds. A quick run does not check them."""
    selected = options.select_parts(WORKLOADS)
    results = await run_in_parallel([partial(run_with_every_peer, options, workload) for workload in selected.values()])
    failures = []
    for (name, workload), runs in zip(selected.items(), results, strict=True):
        table = Table(name)
        for peer, metrics in runs:
            for row, value in metrics.items():
                table.add(row, peer, value)
            for row, (minimum, maximum) in get_bounds(workload, peer).items():
                if not options.quick and not minimum <= metrics[row] <= maximum:
                    failures.append(f"FAILED: {name}, {peer}: {row} is {metrics[row]:.2f}, not {minimum} to {maximum}")
        table.print()
    print(*failures, sep="\n")
    return not failures
