"""The soak test: a million messages under the default `outbox.after`, an upgrade and a sequence of injected faults.

`deployment.py` is the system under test, `apps.py` and `poller.py` generate the traffic, and `faults.py` injects the
faults. At the end, `checks/` compares what the apps were told with the sandbox's record, both in `evidence.py`.
`seeded_faults.py` shows that those checks can fail.
"""

import asyncio
import gc
import time
from functools import partial

from ..launcher import Launcher
from ..options import Options
from ..processes import run_in_parallel
from ..report import Check, print_markdown
from . import seeded_faults
from .app_client import AppClient
from .apps import Apps
from .checks import run_checks
from .checks.resources import MIN_SAMPLE_COUNT
from .deployment import WINDOW, Deployment, PostgresDeployment, SqliteDeployment
from .evidence import SandboxRecord
from .faults import FaultInjector
from .monitor import Monitor
from .poller import Poller

DEPLOYMENTS: dict[str, type[Deployment]] = {
    "One proxy, SQLite": SqliteDeployment,
    "Three, PostgreSQL": PostgresDeployment,
}


async def send_traffic(faults: FaultInjector, monitor: Monitor) -> None:
    """Returns when every fault has been injected, the run is long enough, and every call has ended."""
    deployment, options = faults.deployment, faults.deployment.options
    deadline = time.monotonic() + options.minutes * 60

    def is_long_enough() -> bool:
        sample_count = min(len(replica.process_state.megabytes) for replica in deployment.replicas)
        has_samples = options.quick or sample_count >= MIN_SAMPLE_COUNT
        return has_samples and len(deployment.evidence.outcomes) >= options.messages

    async with asyncio.TaskGroup() as group:
        apps_task = group.create_task(faults.apps.run(options.rate, monitor))
        poller_task = group.create_task(Poller(faults.client).run())
        await faults.inject_each_once()
        if options.quick:
            # The faults were so close together that few windows can be checked against the limit.
            await asyncio.sleep(2 * WINDOW)
            await faults.send_burst()
            await asyncio.sleep(2 * WINDOW)
        else:
            group.create_task(faults.inject_until_stopped())
        while not is_long_enough() and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
        apps_task.cancel()
        poller_task.cancel()
        faults.is_stopped = True
    await faults.client.join_calls()


async def run_soak(options: Options, deployment_type: type[Deployment]) -> list[Check]:
    # Each full collection would traverse a million records, and stall the apps.
    gc.set_threshold(20_000, 50, 1_000_000)
    with Launcher(options) as launcher:
        deployment = deployment_type(launcher, options)
        await deployment.start()
        started_at, monitor, record = time.monotonic(), Monitor(deployment), SandboxRecord()
        interval = min(max(options.messages / options.rate / 60, 2), 15)
        faults = FaultInjector(Apps(AppClient(deployment)), interval)
        if options.seed_faults:
            seeded_faults.seed_before_traffic(faults)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(monitor.run()), group.create_task(deployment.reload_periodically())]
            await send_traffic(faults, monitor)
            monitor.is_sampling = False
            deployment.send_window.open_permanently()
            await monitor.wait_until_drained()
            for task in tasks:
                task.cancel()
        minutes = (time.monotonic() - started_at) / 60
        await deployment.stop_when_idle()
        if options.seed_faults:
            await seeded_faults.exceed_limit(deployment)
        await record.load(deployment.sandbox)
    for replica in deployment.replicas:
        deployment.evidence.exclude_store_failures(replica.proxy.port, replica.read_store_failures())
    counts = dict(deployment.evidence.counts + deployment.corrupter.counts)
    print(f"{deployment_type.__name__}, {minutes:.1f} minutes: {counts}; {record.fault_count} faults", flush=True)
    if options.seed_faults:
        seeded_faults.seed_in_evidence(record, monitor)
        return list(seeded_faults.check_detection(run_checks(record, monitor)))
    return list(run_checks(record, monitor))


async def run(options: Options) -> bool:
    selected = options.select_parts(DEPLOYMENTS)
    columns = await run_in_parallel(
        [partial(run_soak, options, deployment_type) for deployment_type in selected.values()]
    )
    rows = [
        [checks[0].name, *(check.measured + ("" if check.passed else " FAILED") for check in checks)]
        for checks in zip(*columns, strict=True)
    ]
    print_markdown(["Soak", *selected], rows)
    return all(check.passed for checks in columns for check in checks)
