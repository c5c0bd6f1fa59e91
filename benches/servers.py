"""Private servers on loopback, each stopped when its `with` block exits."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import BENCHES_DIRECTORY

import redis

IS_ROOT = os.getuid() == 0
REDIS_EXECUTABLE = os.environ.get("PREHEAT_REDIS", "redis-server")
WAIT_TIMEOUT_SECONDS = 120
POSTGRES_PRODUCTS_SQL = """
CREATE TABLE product (id BIGINT PRIMARY KEY, name VARCHAR(80), price DECIMAL(10, 2), stock INT, descr TEXT);
INSERT INTO product SELECT n, 'Product ' || n, n % 10000 / 100.0, n % 500, repeat(md5(n::text), 5)
FROM generate_series(1, 2000000) n;
VACUUM (FREEZE, ANALYZE) product; CHECKPOINT;"""


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until(condition: Callable[[], object]) -> float:
    """Polls `condition` until it is true. Returns the elapsed seconds."""
    start = time.perf_counter()
    while not condition():
        if time.perf_counter() - start > WAIT_TIMEOUT_SECONDS:
            raise TimeoutError(f"{condition} is still false after {WAIT_TIMEOUT_SECONDS} s")
        time.sleep(0.01)
    return time.perf_counter() - start


def is_port_open(port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def is_command_successful(*command: str) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


@contextmanager
def start_process(*command: str | Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)


class RedisServer:
    def __init__(self, port: int) -> None:
        self.port = port
        self.url = f"redis://127.0.0.1:{port}"
        self.client: Any = redis.Redis("127.0.0.1", port)


@contextmanager
def start_redis(*options: str, port: int = 0) -> Iterator[RedisServer]:
    port = port or find_free_port()
    command = [REDIS_EXECUTABLE, "--bind", "127.0.0.1", "--port", str(port), "--save", "", *options]
    with TemporaryDirectory() as directory, start_process(*command, cwd=directory):
        wait_until(lambda: is_command_successful("redis-cli", "-p", str(port), "ping"))
        yield RedisServer(port)


@contextmanager
def start_redis_cluster() -> Iterator[list[RedisServer]]:
    with ExitStack() as stack:
        options = ["--cluster-enabled", "yes", "--cluster-port"]
        nodes = [stack.enter_context(start_redis(*options, str(find_free_port()))) for _ in range(3)]
        addresses = [f"127.0.0.1:{node.port}" for node in nodes]
        subprocess.check_output(["redis-cli", "--cluster", "create", *addresses, "--cluster-yes"])
        wait_until(lambda: all(node.client.cluster("info")["cluster_state"] == "ok" for node in nodes))
        yield nodes


class MariadbServer:
    def __init__(self, port: int, pid: int) -> None:
        self.port = port
        self.pid = pid
        self.url = f"mysql://root@127.0.0.1:{port}/shop"
        self.client_command = ["mariadb", "--no-defaults", "-h", "127.0.0.1", "-P", str(port), "-u", "root"]

    def execute_sql(self, sql: str) -> None:
        subprocess.run(self.client_command, input=sql.encode(), check=True)


@contextmanager
def start_mariadb() -> Iterator[MariadbServer]:
    """Starts a server with products.sql loaded, and a buffer pool large enough for all of it."""
    with TemporaryDirectory() as directory:
        port = find_free_port()
        options = ["--no-defaults", f"--datadir={directory}"]
        if IS_ROOT:
            options.append("--user=root")
        subprocess.check_output(["mariadb-install-db", *options, "--auth-root-authentication-method=normal"])
        options += ["--bind-address=127.0.0.1", f"--port={port}", "--socket=socket", "--innodb-buffer-pool-size=2G"]
        with start_process("mariadbd", *options) as process:
            server = MariadbServer(port, process.pid)
            wait_until(lambda: is_command_successful(*server.client_command, "-e", "SELECT 1"))
            server.execute_sql((BENCHES_DIRECTORY / "products.sql").read_text())
            yield server


@contextmanager
def start_postgres() -> Iterator[str]:
    """Starts a server with the same rows as products.sql. Yields its URL."""
    bin_directory = Path(max(glob.glob("/usr/lib/postgresql/*/bin/initdb"))).parent
    with TemporaryDirectory() as directory:
        # PostgreSQL refuses to run as root.
        user = "nobody" if IS_ROOT else None
        port = find_free_port()
        shutil.chown(directory, user or os.getuid())
        initdb_command = [
            f"{bin_directory}/initdb",
            "-D.",
            "-Upostgres",
            "-Atrust",
            "-EUTF8",
            "--no-locale",
            "--no-sync",
        ]
        subprocess.check_output(initdb_command, cwd=directory, user=user)
        options = ["-D.", "-F", "-h127.0.0.1", "-k", "", f"-p{port}", "--shared-buffers=2GB"]
        with start_process(bin_directory / "postgres", *options, cwd=directory, user=user):
            url = f"postgres://postgres@127.0.0.1:{port}/postgres"
            wait_until(lambda: is_command_successful(f"{bin_directory}/psql", url, "-c", "SELECT 1"))
            subprocess.check_output(
                [bin_directory / "psql", "-vON_ERROR_STOP=1", url], input=POSTGRES_PRODUCTS_SQL.encode()
            )
            yield url
