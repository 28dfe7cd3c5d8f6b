"""Measures waspy-proxy and prints Markdown tables. Run it from the repository's root, after `cargo build --release`."""

import argparse
import resource
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

from . import cost, defaults, outbox, polling, priorities, processes, replicas, soak, waits
from .options import Options

# Each function returns whether all its checks passed.
ENTRY_POINTS: dict[str, tuple[Callable[[Options], Awaitable[bool]], str]] = {
    "defaults": (defaults.run, "checks that no message is lost or doubled with the default settings"),
    "waits": (waits.run, "wait times and lost messages, compared with nginx and with direct calls"),
    "priorities": (priorities.run, "queue times of chat and other urgent requests during campaigns"),
    "polling": (polling.run, "reads beside a campaign and chat, compared with nginx and with direct calls"),
    "replicas": (replicas.run, "several proxies on one account, with Redis, PostgreSQL or neither"),
    "cost": (cost.run, "CPU, memory and latency, compared with nginx and HAProxy"),
    "outbox": (outbox.run, "the outbox compared with beanstalkd and Redis, and with a small and a large store"),
    "soak": (soak.run, "a million messages under faults, checked against the sandbox's record; needs root"),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python3 -m harness",
        description=__doc__,
        epilog="\n".join(f"{name:12}{description}" for name, (_, description) in ENTRY_POINTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=ENTRY_POINTS)
    parser.add_argument("--binary", type=Path, default=Path("target/release/waspy-proxy"), help="the proxy to measure")
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="BINARY",
        help="an earlier proxy, which `cost` measures, and `outbox` and `soak` upgrade",
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run only the parts or rows whose name contains TEXT"
    )
    parser.add_argument("--rounds", type=int, default=3, help="samples of each metric (default: 3)")
    parser.add_argument("--messages", type=int, default=1_000_000, help="the message count of the soak and large store")
    parser.add_argument("--rate", type=int, default=1250, help="the soak's messages a second (default: 1250)")
    parser.add_argument("--minutes", type=float, default=60, help="the soak's maximum send time (default: 60)")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="the working directory; logs are kept")
    parser.add_argument("--quick", action="store_true", help="a smoke test, accelerated or shortened")
    parser.add_argument("--seed-faults", action="store_true", help="pass only if the soak's checks catch seeded faults")
    arguments = parser.parse_args()
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} is missing; run `cargo build --release`")
    if arguments.baseline and not arguments.baseline.is_file():
        parser.error(f"--baseline: {arguments.baseline} is not a file")

    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    with tempfile.TemporaryDirectory() as temporary_directory:
        options = Options(
            binary=arguments.binary,
            baseline=arguments.baseline,
            directory=(arguments.keep or Path(temporary_directory)).resolve(),
            only=arguments.only,
            rounds=1 if arguments.quick else arguments.rounds,
            messages=2000 if arguments.quick else arguments.messages,
            rate=80 if arguments.quick else arguments.rate,
            minutes=arguments.minutes,
            quick=arguments.quick,
            seed_faults=arguments.seed_faults,
        )
        options.prepare_directory()
        return 0 if processes.run(lambda: ENTRY_POINTS[arguments.name][0](options)) else 1


if __name__ == "__main__":
    sys.exit(main())
