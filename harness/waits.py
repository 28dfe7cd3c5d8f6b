"""Wait times and lost messages of the proxy with no settings, compared with direct calls and with nginx.

Each pair of a peer and a workload has its own fixture, and all run concurrently.
"""

import asyncio
import itertools
import statistics
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from .client import build_request
from .fixture import RETRY_DELAYS, Fixture, Result, get_error_flags, get_waits, run_scenario
from .launcher import Server
from .options import Options
from .processes import run_in_parallel
from .report import PROXY_NAME, Table, get_p95
from .waspy import LIMIT, MESSAGES, WINDOW

CHART = Path(__file__).parent.parent / "docs/images/performance.svg"
TRANSIENT_STATUSES = {429, 500, 502, 503, 504}
CLIENT_TIMEOUT = 15

BURST_WAIT = "Burst of 100: mean wait, s"
CHAT_WAIT = "Chat during a campaign: p95 wait, s"
CHAT_QUOTA = "Chat during a campaign: quota used, %"
REPLIES_WAIT = "Replies to a campaign: p95 wait, s"
LIST_LOST = "2,000 with a 15 s timeout: lost"


class Send(Protocol):
    """Sends one message through a peer: a template or, if `template` is None, a text."""

    async def __call__(self, template: str | None = None, timeout: float | None = None) -> Result: ...


def create_sender(fixture: Fixture, server: Server) -> Send:
    async def send(template: str | None = None, timeout: float | None = None) -> Result:
        # nginx cannot read a message's type, so its zones require a separate API key for chat.
        return await fixture.send(server, template, timeout, key="wspy_template" if template else "wspy_text")

    return send


async def start_proxy(fixture: Fixture) -> Send:
    return create_sender(fixture, await fixture.start_proxy())


async def send_directly(fixture: Fixture, data: bytes, timeout: float | None = None) -> Result:
    """No proxy. The app retries as Waspy advises. `timeout` applies to each try."""
    started_at = fixture.now()
    for delay in [*RETRY_DELAYS, None]:
        result = await fixture.send_request(fixture.sandbox, data, timeout)
        if delay is None or (result.response and result.response.status not in TRANSIENT_STATUSES):
            break
        retry_after = int(result.response.headers.get("retry-after", 0)) * fixture.speed if result.response else 0
        await fixture.sleep((retry_after or delay) + fixture.random.uniform(0, 0.25))
    return result if result.failed else result._replace(wait=fixture.now() - started_at)


async def create_direct_sender(fixture: Fixture) -> Send:
    async def send(template: str | None = None, timeout: float | None = None) -> Result:
        return await send_directly(fixture, build_request("POST", MESSAGES, fixture.build_message(template)), timeout)

    return send


async def start_nginx(fixture: Fixture, limit: str, chat: int = 30) -> Send:
    # The rate is one short of the limit: at exactly 120 a minute, jitter puts 121 into some windows.
    rates = {"all": LIMIT - 1, "chat": chat, "campaign": LIMIT - 1 - chat}
    scaled = {zone: rate * fixture.speed for zone, rate in rates.items()}
    server = await fixture.launcher.start_nginx(
        "nginx-limit.conf", upstream=fixture.sandbox.port, limit=limit, **scaled
    )
    return create_sender(fixture, server)


PEERS: dict[str, Callable[[Fixture], Awaitable[Send]]] = {
    PROXY_NAME: start_proxy,
    "direct, retrying": create_direct_sender,
    "nginx, even": partial(start_nginx, limit="limit_req zone=all burst=10000;"),
    "nginx, burst 120": partial(start_nginx, limit="limit_req zone=all burst=10000 delay=120;"),
    "nginx, two zones": partial(
        start_nginx, limit="limit_req zone=chat burst=10000 delay=5; limit_req zone=campaign burst=10000;"
    ),
}


async def measure_burst(fixture: Fixture, send: Send) -> dict[str, float]:
    return {BURST_WAIT: statistics.fmean(get_waits(await fixture.send_in_chunks(100, 100, partial(send, "sale"))))}


async def measure_chat(fixture: Fixture, send: Send) -> dict[str, float]:
    """Chat runs alone for a window, and then for three after a burst of 480 templates."""
    await fixture.send_at_random(15, WINDOW, send)
    first_campaign_number = next(fixture.numbers)
    fixture.spawn(fixture.send_in_chunks(480, 480, partial(send, "sale")))
    chat = await fixture.send_at_random(15, 3 * WINDOW, send)
    return {
        CHAT_WAIT: get_p95(get_waits(chat)),
        CHAT_QUOTA: await fixture.get_quota_used(3, from_number=first_campaign_number),
    }


async def measure_replies(fixture: Fixture, send: Send) -> dict[str, float]:
    """On an idle account, 30 replies a minute begin 10 s after a burst of 300 templates."""
    fixture.spawn(fixture.send_in_chunks(300, 300, partial(send, "sale")))
    await fixture.sleep(10)
    return {REPLIES_WAIT: get_p95(get_waits(await fixture.send_at_random(30, 2 * WINDOW, send)))}


async def measure_list_with_timeout(fixture: Fixture, send: Send) -> dict[str, float]:
    """2,000 templates in chunks of 200, for 19 minutes. A message delivered after its client's timeout is not lost."""
    started_at = fixture.now()
    results = await fixture.send_in_chunks(2000, 200, partial(send, "sale", CLIENT_TIMEOUT))
    app_seconds = fixture.now() - started_at
    report = await fixture.wait_until_drained()
    return {
        LIST_LOST: len(results) - (report["delivered"] - report["doubled"]),
        "2,000 with a 15 s timeout: doubled": report["doubled"],
        "2,000 with a 15 s timeout: client errors": sum(get_error_flags(results)),
        "2,000 with a 15 s timeout: the app's time, s": app_seconds,
        "2,000 with a 15 s timeout: 429s from Waspy": report["rate_limited"],
    }


async def measure_faults(fixture: Fixture, send: Send) -> dict[str, float]:
    """240 templates, one a second."""
    await fixture.sandbox.post("/sandbox/faults", {"rate": 0.05})
    results = await fixture.send_at_times(range(240), partial(send, "sale"))
    doubled = (await fixture.sandbox.get_report())["doubled"]
    return {"5% faults: doubled or failed, of 240": doubled + sum(get_error_flags(results))}


Workload = Callable[[Fixture, Send], Awaitable[dict[str, float]]]
WORKLOADS: dict[str, Workload] = {
    "burst": measure_burst,
    "chat": measure_chat,
    "replies": measure_replies,
    "list": measure_list_with_timeout,
    "faults": measure_faults,
}


async def run_with_every_peer(options: Options, workload: Workload) -> list[tuple[str, dict[str, float]]]:
    async def run_with_peer(peer: str, fixture: Fixture) -> tuple[str, dict[str, float]]:
        return peer, await workload(fixture, await PEERS[peer](fixture))

    runs = itertools.product(PEERS, range(options.rounds))
    return await asyncio.gather(
        *(run_scenario(options, str(seed), partial(run_with_peer, peer)) for peer, seed in runs)
    )


async def run(options: Options) -> bool:
    results = await run_in_parallel(
        [partial(run_with_every_peer, options, workload) for workload in options.select_parts(WORKLOADS).values()]
    )
    table = Table("Waits")
    for peer, metrics in itertools.chain(*results):
        for row, value in metrics.items():
            table.add(row, peer, value)
    table.print()
    if not options.quick and not options.only:
        CHART.write_text(table.render_chart([BURST_WAIT, REPLIES_WAIT, CHAT_WAIT, LIST_LOST]))
    return True
