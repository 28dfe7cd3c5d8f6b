"""Starts the proxy, the sandbox and the peers on free ports, measures their resource usage, and stops them."""

import asyncio
import contextlib
import glob
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from .client import HOST, Client, Json, build_request
from .options import Options

PEERS = Path(__file__).parent / "peers"
PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))])
# The proxy inherits none of the user's variables, which could point it at the real Waspy or a real store.
ENVIRONMENT = {"PATH": PATH}
OUTBOX_KEY = {"WASPY_PROXY_OUTBOX_KEY": "5a" * 32}

Command = Sequence[str | int | Path]


def _build_arguments(command: Command) -> list[str]:
    if not shutil.which(str(command[0]), path=PATH):
        sys.exit(f"{command[0]} is missing; harness/install.sh installs what the harness needs")
    return [str(argument) for argument in command]


async def run_command(command: Command, directory: Path, environment: Mapping[str, str] | None = None) -> str:
    """Runs `command` and returns its stdout. Raises CalledProcessError, with its stderr, if it fails."""
    arguments, variables = _build_arguments(command), {**ENVIRONMENT, **(environment or {})}
    try:
        return await asyncio.to_thread(
            subprocess.check_output, arguments, cwd=directory, env=variables, stderr=subprocess.PIPE, text=True
        )
    except subprocess.CalledProcessError as error:
        error.add_note(error.stderr)
        raise


def build_caller(key: str, **settings: str) -> Json:
    """Builds the entry of the proxy's `callers` for `key`."""
    return {
        "name": key.removeprefix("wspy_").replace("@", "_"),
        "key_sha256": hashlib.sha256(key.encode()).hexdigest(),
        **settings,
    }


class Server:
    """A program that listens on a port. It can be stopped, and started again on the same port."""

    process: subprocess.Popen[bytes]
    started_at: float

    def __init__(
        self, command: Command, port: int, directory: Path, environment: Mapping[str, str] | None = None
    ) -> None:
        self.command, self.port, self.directory, self.environment = command, port, directory, environment or {}
        self.client = Client(port)
        self.log = directory / f"{port}.log"

    async def start(self) -> None:
        """Returns once the program is ready."""
        arguments, variables = _build_arguments(self.command), {**ENVIRONMENT, **self.environment}
        with self.log.open("ab") as log:
            self.started_at = time.monotonic()
            self.process = subprocess.Popen(
                arguments, cwd=self.directory, env=variables, stdout=log, stderr=log, start_new_session=True
            )
        while not await self.is_ready():
            elapsed = time.monotonic() - self.started_at
            if self.process.poll() is not None or elapsed > 120:
                raise RuntimeError(f"{arguments[0]} did not start: {self.log.read_text()[-2000:]}")
            # The poll interval grows, to time a fast start precisely without slowing a long one.
            await asyncio.sleep(elapsed / 20 if elapsed > 0.02 else 0)

    async def is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    async def stop(self, stop_signal: signal.Signals) -> int:
        """Returns the exit status."""
        self.process.send_signal(stop_signal)
        while (status := self.process.poll()) is None:
            await asyncio.sleep(0.01)
        return status

    def kill(self) -> None:
        self.client.close()
        if hasattr(self, "process") and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def pin_to_core(self, core: int) -> None:
        for thread in self._list_threads():
            os.sched_setaffinity(int(thread.name), {core})

    def get_cpu_seconds(self) -> float:
        """Sums the running processes only, so PostgreSQL's exited backends are not counted."""
        nanoseconds = 0
        for thread in self._list_threads():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                nanoseconds += int((thread / "schedstat").read_text().split()[0])
        return nanoseconds / 1e9

    def get_memory_megabytes(self, field: str = "Pss") -> float:
        """Sums `field` of smaps_rollup over all its processes. Pss divides a shared page among its users."""
        rollups = [(process / "smaps_rollup").read_text() for process in self._list_processes()]
        return sum(int(rollup.split(f"\n{field}:")[1].split()[0]) for rollup in rollups) * 1024 / 1e6

    def count_descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def _list_processes(self) -> list[Path]:
        pid = self.process.pid
        return [
            Path(f"/proc/{child}") for child in [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
        ]

    def _list_threads(self) -> list[Path]:
        return [Path(thread) for process in self._list_processes() for thread in glob.glob(f"{process}/task/*")]


class Proxy(Server):
    admin: Client
    home_directory: Path
    """A temporary `HOME`, below which the default store is created."""
    invocation: Command
    """The binary with its settings, to which a subcommand can be added."""
    settings_file: Path
    upstream_url: str

    def write_settings(self, settings: Json) -> None:
        """Replaces the file atomically, with `settings` and this proxy's addresses."""
        addresses = {"listen": f"{HOST}:{self.port}", "admin_listen": f"{HOST}:{self.admin.port}"}
        upstream = {**settings.get("upstream", {}), "url": self.upstream_url}
        temporary_file = self.settings_file.with_suffix(".tmp")
        temporary_file.write_text(json.dumps({**settings, **addresses, "upstream": upstream}))
        temporary_file.replace(self.settings_file)

    def build_subcommand(self, *arguments: str) -> Command:
        binary, *settings = self.invocation
        return [binary, *arguments, *settings]

    async def run(self, *arguments: str) -> str:
        """Runs a subcommand with this proxy's settings, and returns its stdout."""
        return await run_command(self.build_subcommand(*arguments), self.directory, self.environment)


class Sandbox(Server):
    async def get_report(self, query: str = "") -> Json:
        return (await self.client.get(f"/sandbox/report?{query}")).json()

    async def post(self, path: str, body: Json) -> None:
        await self.client.expect(200, build_request("POST", path, body))


class Postgres(Server):
    @staticmethod
    def wrap_as_postgres_user(command: Command) -> Command:
        """PostgreSQL refuses to run as root."""
        setpriv = ["setpriv", "--reuid", "postgres", "--regid", "postgres", "--clear-groups"]
        return [*setpriv, *command] if os.geteuid() == 0 else command

    @property
    def url(self) -> str:
        return get_postgres_url(self.port)

    async def is_ready(self) -> bool:
        """PostgreSQL listens before its recovery has finished."""
        with contextlib.suppress(subprocess.CalledProcessError):
            await run_command(
                ["pg_isready", "-h", HOST, "-p", self.port, "-U", "harness", "-d", "postgres"], self.directory
            )
            return True
        return False

    def kill(self) -> None:
        """Its children leave its process group, so it must terminate them itself."""
        if hasattr(self, "process"):
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()


class Launcher(contextlib.ExitStack):
    """Starts programs in a new directory, and kills them at the end of its `with` block."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.binary = options.binary_copy
        self.directory = Path(tempfile.mkdtemp(dir=options.directory))
        self.directory.chmod(0o755)

    def reserve_port(self) -> int:
        """Returns a free port. It stays bound, not listening, so no other program gets it while its server is down."""
        reservation = self.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((HOST, 0))
        return int(reservation.getsockname()[1])

    async def start_proxy(
        self,
        upstream: str,
        settings: Json | None = None,
        wrapper: Command = (),
        *,
        has_home: bool = True,
        binary: Path | None = None,
    ) -> Proxy:
        """`upstream` is a URL, and `wrapper` is a program that runs the proxy, such as strace."""
        port, admin_port, settings = self.reserve_port(), self.reserve_port(), settings or {}
        file = self.directory / f"{port}.yaml"
        invocation: Command = [binary or self.binary, "--config", file]
        home_directory = Path(tempfile.mkdtemp(prefix=f"{port}-home-", dir=self.directory))
        environment = ({"HOME": str(home_directory)} if has_home else {}) | (OUTBOX_KEY if "outbox" in settings else {})
        proxy = Proxy([*wrapper, *invocation], port, self.directory, environment)
        proxy.admin, proxy.invocation, proxy.home_directory = Client(admin_port), invocation, home_directory
        proxy.settings_file, proxy.upstream_url = file, upstream
        proxy.write_settings(settings)
        self.callback(proxy.admin.close)
        await self._start(proxy)
        return proxy

    async def start_sandbox(self, **flags: object) -> Sandbox:
        port = self.reserve_port()
        options = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        sandbox = Sandbox([self.binary, "sandbox", f"--listen={HOST}:{port}", *options], port, self.directory)
        await self._start(sandbox)
        return sandbox

    async def start_nginx(self, template: str, **values: object) -> Server:
        port = self.reserve_port()
        file = self._render_template(template, port=port, **values)
        return await self._start_command(
            ["nginx", "-p", self.directory, "-c", file, "-g", f"daemon off; pid {port}.pid;"], port
        )

    async def start_haproxy(self, **values: object) -> Server:
        port = self.reserve_port()
        return await self._start_command(
            ["haproxy", "-db", "-f", self._render_template("haproxy.cfg", port=port, **values)], port
        )

    async def start_redis(self, *flags: str) -> Server:
        port = self.reserve_port()
        return await self._start_command(["redis-server", "--bind", HOST, "--port", port, "--save", "", *flags], port)

    async def start_beanstalkd(self, *flags: str) -> Server:
        port = self.reserve_port()
        return await self._start_command(["beanstalkd", "-l", HOST, "-p", port, "-b", self.directory, *flags], port)

    async def start_postgres(self, *flags: str, disk: Path | None = None) -> Postgres:
        port, data = self.reserve_port(), (disk or self.directory) / "postgres"
        data.mkdir(mode=0o700)
        if os.geteuid() == 0:
            shutil.chown(data, "postgres")
        create: Command = ["initdb", "--no-sync", "--auth=trust", "--username=harness", "--encoding=UTF8", data]
        await run_command(Postgres.wrap_as_postgres_user(create), self.directory)
        command: Command = ["postgres", "-D", data, "-h", HOST, "-p", port, "-k", "", *flags]
        postgres = Postgres(Postgres.wrap_as_postgres_user(command), port, self.directory)
        await self._start(postgres)
        return postgres

    async def start_pgbouncer(self, postgres: Postgres) -> Server:
        port = self.reserve_port()
        file = self._render_template("pgbouncer.ini", port=port, postgres_port=postgres.port)
        return await self._start_command(Postgres.wrap_as_postgres_user(["pgbouncer", file]), port)

    async def _start_command(self, command: Command, port: int) -> Server:
        server = Server(command, port, self.directory)
        await self._start(server)
        return server

    async def _start(self, server: Server) -> None:
        self.callback(server.kill)
        await server.start()

    def _render_template(self, template: str, **values: object) -> Path:
        """Copies a file of peers/ with each @name@ replaced."""
        text = (PEERS / template).read_text()
        for name, value in values.items():
            text = text.replace(f"@{name}@", str(value))
        file = self.directory / f"{values['port']}.conf"
        file.write_text(text)
        return file


def get_local_url(port: int, scheme: str = "http") -> str:
    return f"{scheme}://{HOST}:{port}"


def get_postgres_url(port: int) -> str:
    return f"postgres://harness@{HOST}:{port}/postgres?sslmode=disable"
