"""The outbox's throughput compared with two queues that fsync before responding, and its latency by store size."""

import asyncio
import itertools
import math
import select
import signal
import socket
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from functools import partial

from . import waspy, wrk
from .client import HOST, Client, Json, build_request
from .launcher import Command, Launcher, Proxy, Server, get_local_url, run_command
from .options import Options
from .report import PROXY_NAME, Table
from .waspy import CHANNELS, MESSAGES

CONNECTION_COUNT, MESSAGE_BYTES = 64, 300
LOAD = wrk.Load("POST", MESSAGES, kind="template", size=MESSAGE_BYTES, connections=CONNECTION_COUNT)
TEMPLATE = "spring_sale"
"""The name that load.lua gives its templates."""
SYNCED_REDIS = ("--appendonly", "yes", "--appendfsync", "always")

numbers = itertools.count()


def build_settings(store: str = "outbox.db", limit: int = 120) -> Json:
    return {"outbox": {"after": "0s", "store": store, "expires": "30d", "max_bytes": "4GiB"}, "quota": {"limit": limit}}


async def start_proxy(launcher: Launcher, store: str = "outbox.db", limit: int = 120, wrapper: Command = ()) -> Proxy:
    sandbox = await launcher.start_sandbox(limit=limit)
    return await launcher.start_proxy(get_local_url(sandbox.port), build_settings(store, limit), wrapper)


async def store_message(proxy: Proxy, template: str = TEMPLATE) -> str:
    """Returns the path at which the receipt can be looked up."""
    response = await proxy.client.expect(
        202, build_request("POST", MESSAGES, waspy.build_message(next(numbers), template))
    )
    return response.headers["location"]


async def measure_milliseconds(call: Awaitable[object]) -> float:
    started_at = time.monotonic()
    await call
    return (time.monotonic() - started_at) * 1e3


async def measure_median_milliseconds(calls: Iterable[Awaitable[object]]) -> float:
    return statistics.median([await measure_milliseconds(call) for call in calls])


# Receipts a second


async def measure_proxy_rate(launcher: Launcher, seconds: int, store: str = "outbox.db") -> float:
    proxy = await start_proxy(launcher, store)
    await store_message(proxy)
    # Waspy takes two messages a second, so almost every 202 is a receipt.
    result = await wrk.run(get_local_url(proxy.port), LOAD, seconds)
    return result.requests / result.seconds


async def measure_postgres_rate(launcher: Launcher, seconds: int) -> float:
    return await measure_proxy_rate(launcher, seconds, (await launcher.start_postgres()).url)


def put_jobs(beanstalkd: Server, seconds: float = math.inf, count: float = math.inf) -> float:
    """Puts jobs on every connection, one at a time each, and returns the rate per second.

    No load generator speaks beanstalkd's protocol. This loop makes two system calls a job, and nothing else.
    """
    job = b"put 0 0 60 %d\r\n%s\r\n" % (MESSAGE_BYTES, b"x" * MESSAGE_BYTES)
    with ExitStack() as stack:
        poll = stack.enter_context(select.epoll())
        connections = (
            stack.enter_context(socket.create_connection((HOST, beanstalkd.port))) for _ in range(CONNECTION_COUNT)
        )
        sockets = {connection.fileno(): connection for connection in connections}
        started_at, inserted = time.monotonic(), 0
        for descriptor, connection in sockets.items():
            poll.register(descriptor, select.EPOLLIN)
            connection.sendall(job)
        while (elapsed := time.monotonic() - started_at) < seconds and inserted < count:
            for descriptor, _ in poll.poll():
                if not (reply := sockets[descriptor].recv(64)).startswith(b"INSERTED"):
                    raise RuntimeError(f"beanstalkd replied {reply!r}, expected INSERTED")
                inserted += 1
                sockets[descriptor].sendall(job)
        return inserted / elapsed


async def measure_beanstalkd_rate(launcher: Launcher, seconds: int) -> float:
    return put_jobs(await launcher.start_beanstalkd("-f0"), seconds)


async def push_to_redis(redis: Server, count: int, pipeline: int = 1) -> float:
    """Returns the rate per second."""
    flags: Command = [
        "-h",
        HOST,
        "-p",
        redis.port,
        "-c",
        CONNECTION_COUNT,
        "-d",
        MESSAGE_BYTES,
        "-n",
        count,
        "-P",
        pipeline,
    ]
    output = await run_command(["redis-benchmark", *flags, "-t", "lpush", "--csv"], redis.directory)
    return float(output.splitlines()[-1].split(",")[1].strip('"'))


async def measure_redis_rate(launcher: Launcher, seconds: int) -> float:
    return await push_to_redis(await launcher.start_redis(*SYNCED_REDIS), count=seconds * 50_000)


async def compare_with_peers(options: Options) -> None:
    table = Table("Storing")
    rates: dict[str, Callable[[Launcher, int], Awaitable[float]]] = {
        PROXY_NAME: measure_proxy_rate,
        f"{PROXY_NAME} on PostgreSQL": measure_postgres_rate,
        "beanstalkd": measure_beanstalkd_rate,
        "Redis": measure_redis_rate,
    }
    for name, rate in list(rates.items()) * options.rounds:
        with Launcher(options) as launcher:
            table.add("Receipts a second", name, await rate(launcher, 1 if options.quick else 2))
    with Launcher(options) as launcher:
        # They are filled without syncing, which changes only how long it takes.
        beanstalkd, redis = await launcher.start_beanstalkd("-F"), await launcher.start_redis()
        put_jobs(beanstalkd, count=options.messages)
        await push_to_redis(redis, options.messages, pipeline=16)
        for name, server in {"beanstalkd": beanstalkd, "Redis": redis}.items():
            table.add(f"Memory with {options.messages:,} stored, MB", name, server.get_memory_megabytes("Rss"))
    table.print()


# A small and a large store


async def fill_store(proxy: Proxy, count: int) -> None:
    """wrk cannot stop at a count, so it runs for 1 s at a time, and this program stores the remainder."""
    max_per_second = 10_000
    while count > max_per_second * 1.5:
        stored = (await wrk.run(get_local_url(proxy.port), LOAD)).requests
        count, max_per_second = count - stored, max(max_per_second, stored)
    for chunk in range(0, count, CONNECTION_COUNT):
        await asyncio.gather(*(store_message(proxy) for _ in range(min(CONNECTION_COUNT, count - chunk))))


async def time_searches(proxy: Proxy, receipts: list[str], add_sample: Callable[[str, float], None]) -> None:
    """Searches for each of the stored `receipts`, through the API and the commands, and checks that it is found."""
    stored = [(await proxy.client.get(receipt)).json()["data"] for receipt in receipts]

    async def find_by_api(field: str, expected: Json) -> None:
        found = (await proxy.client.get(f"/_proxy/outbox?{field}={expected[field]}")).json()["data"]
        if [request["id"] for request in found] != [expected["id"]]:
            raise RuntimeError(f"the search by {field} found {found}, expected {expected['id']}")

    async def find_by_command(flag: str, field: str, expected: Json) -> None:
        if expected["id"] not in await proxy.run("outbox", "list", flag, expected[field]):
            raise RuntimeError(f"`outbox list {flag}` did not find {expected['id']}")

    for field, flag in {"to": "--to", "clientRef": "--client-ref"}.items():
        calls = (find_by_api(field, request) for request in stored)
        add_sample(f"A search by `{field}`, ms", await measure_median_milliseconds(calls))
        commands = (find_by_command(flag, field, request) for request in stored[:5])
        add_sample(f"`outbox list {flag}`, ms", await measure_median_milliseconds(commands))


async def time_calls(proxy: Proxy, add_sample: Callable[[str, float], None]) -> None:
    def get(client: Client, path: str) -> Iterable[Awaitable[object]]:
        return (client.get(path) for _ in range(50))

    receipts = [await store_message(proxy) for _ in range(50)]
    add_sample("A receipt, ms", await measure_median_milliseconds(store_message(proxy) for _ in range(50)))
    add_sample("A lookup, ms", await measure_median_milliseconds(map(proxy.client.get, receipts)))
    await time_searches(proxy, receipts, add_sample)
    cancellations = (proxy.client.expect(200, build_request("DELETE", receipt)) for receipt in receipts)
    add_sample("Cancelling one, ms", await measure_median_milliseconds(cancellations))
    for path in ("/status", "/metrics"):
        add_sample(f"`{path}`, ms", await measure_median_milliseconds(get(proxy.admin, path)))
    add_sample("`outbox`, ms", await measure_median_milliseconds(proxy.run("outbox") for _ in range(5)))
    await proxy.stop(signal.SIGTERM)
    await proxy.start()
    await proxy.client.get(receipts[0])
    add_sample("Start to first lookup, ms", (time.monotonic() - proxy.started_at) * 1e3)


async def time_commands(proxy: Proxy, add_sample: Callable[[str, float], None]) -> None:
    """Each command applies to the whole backlog, while another template keeps getting receipts."""
    peak_megabytes, slowest_receipt = 0.0, 0.0
    measure: Command = ["time", "--format=%M", "--output=peak", "sh", "-c", 'exec "$@" >/dev/null', "sh"]
    changes = ("pause", "resume", "cancel --dry-run", "cancel", "retry --state cancelled")
    for arguments in ("list --csv", "list --json", *changes):
        command = [*measure, *proxy.build_subcommand("outbox", *arguments.split(), "--template", TEMPLATE)]
        running = asyncio.create_task(measure_milliseconds(run_command(command, proxy.directory, proxy.environment)))
        while not running.done():
            slowest_receipt = max(slowest_receipt, await measure_milliseconds(store_message(proxy, "other")))
            await asyncio.wait([running], timeout=0.05)
        add_sample(f"`outbox {arguments}`, ms", running.result())
        peak_megabytes = max(peak_megabytes, int((proxy.directory / "peak").read_text()) * 1024 / 1e6)
    add_sample("Peak memory of those commands, MB", peak_megabytes)
    add_sample("Slowest receipt during them, ms", slowest_receipt)


async def compare_store_sizes(options: Options) -> None:
    table = Table("Stored")
    for count in sorted({1000, min(50_000, options.messages), options.messages}):

        def add_sample(row: str, value: float, column: str = f"{count:,}") -> None:
            table.add(row, column, value)

        with Launcher(options) as launcher:
            proxy = await start_proxy(launcher)
            await fill_store(proxy, count)
            add_sample("The proxy's memory, MB", proxy.get_memory_megabytes("Rss"))
            add_sample(
                "The store, MB", sum(file.stat().st_size for file in launcher.directory.glob("outbox.db*")) / 1e6
            )
            for _ in range(options.rounds):
                await time_calls(proxy, add_sample)
            await time_commands(proxy, add_sample)
    table.print()


async def measure_migration(options: Options) -> None:
    """Fills a store with the binary of `--baseline`, and opens it with the new one."""
    if not options.baseline:
        return
    table, column = Table("Migrated"), f"{options.messages:,}"
    with Launcher(options) as launcher:
        upstream = get_local_url((await launcher.start_sandbox()).port)
        old_proxy = await launcher.start_proxy(upstream, build_settings(), binary=options.baseline_copy)
        receipts = [await store_message(old_proxy) for _ in range(50)]
        await fill_store(old_proxy, options.messages)
        await old_proxy.stop(signal.SIGTERM)
        proxy = await launcher.start_proxy(upstream, build_settings())
        for row, path in {"lookup": receipts[0], "search": "/_proxy/outbox?to=1"}.items():
            while (await proxy.client.exchange(build_request("GET", path))).status == 503:
                await asyncio.sleep(0.1)
            table.add(f"Start to first {row}, s", column, time.monotonic() - proxy.started_at)
        await time_searches(proxy, receipts, lambda row, value: table.add(row, column, value))
    table.print()


# A disk that stalls


async def measure_stalled_disk(options: Options) -> None:
    """strace delays every fsync, and no other system call."""
    stall = 0.1 if options.quick else 0.25
    delay = f"--inject=fsync,fdatasync:delay_enter={round(stall * 1000)}ms"
    strace = ["strace", "--follow-forks", "--seccomp-bpf", "--output=/dev/null", "--trace=fsync,fdatasync", delay]
    table = Table(f"Each sync takes {stall} s")
    with Launcher(options) as launcher:
        proxy = await start_proxy(launcher, limit=1_000_000, wrapper=strace)
        timed_get = partial(proxy.client.get, CHANNELS)
        await timed_get()
        for _ in range(options.rounds):
            receipt, get_latencies = asyncio.create_task(measure_milliseconds(store_message(proxy))), []
            while not receipt.done():
                get_latencies.append(await measure_milliseconds(timed_get()))
                await asyncio.sleep(0.005)
            table.add("A receipt", "ms", receipt.result())
            table.add("The slowest concurrent request that is not stored", "ms", max(get_latencies))
    table.print()


PARTS = {
    "peers": compare_with_peers,
    "sizes": compare_store_sizes,
    "migration": measure_migration,
    "stall": measure_stalled_disk,
}


async def run(options: Options) -> bool:
    for part in options.select_parts(PARTS).values():
        await part(options)
    return True
