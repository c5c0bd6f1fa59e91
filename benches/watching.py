"""`watch`: its reaction times, its refresh rate, and its CPU and memory usage."""

import itertools
import json
import os
import random
import sqlite3
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import BenchmarkContext, check_condition, print_row, print_table_header
from servers import RedisServer, find_free_port, start_process, start_redis, wait_until

PLANNED_KEY_COUNT = 20_000
REFRESHED_KEY_COUNT = 200_000
REFRESH_TIMEOUT_SECONDS = 20
SPIKE_REQUEST_COUNT = 2000
IDLE_SECONDS = 30
SOAK_LINES_PER_SECOND = 50_000
SOAK_WRITES_PER_SECOND = 10
# Indexes into /proc/PID/stat, counted from the field after the command name.
USER_TICKS_INDEX = 11
SYSTEM_TICKS_INDEX = 12
RESIDENT_PAGES_INDEX = 21
JOB_TEMPLATE = """store = 'store'
logs.paths = ['access.log*']
rank = {{ method = 'last', coverage = 1.0 }}
database.url = 'sqlite:shop.db'
redis.url = '{redis_url}'
[[cache]]
name = 'product'
match = 'GET /product/{{id:int}}'
sql = 'SELECT id, name FROM product WHERE id IN (:id)'
key = 'product:{{id}}'
ttl = '24h'
"""


@dataclass(frozen=True)
class ResourceUsage:
    cpu_seconds: float
    resident_megabytes: float


@dataclass(frozen=True)
class RefreshMeasurement:
    seconds: float
    usage: ResourceUsage


def read_resource_usage(pid: int) -> ResourceUsage:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    ticks = int(fields[USER_TICKS_INDEX]) + int(fields[SYSTEM_TICKS_INDEX])
    return ResourceUsage(
        cpu_seconds=ticks / os.sysconf("SC_CLK_TCK"),
        resident_megabytes=int(fields[RESIDENT_PAGES_INDEX]) * os.sysconf("SC_PAGE_SIZE") / 1e6,
    )


def create_database(path: Path, row_count: int) -> None:
    with sqlite3.connect(path) as database:
        database.execute("CREATE TABLE product (id INTEGER PRIMARY KEY, name TEXT)")
        rows = ([product_id] for product_id in range(row_count))
        database.executemany("INSERT INTO product VALUES (?, 'Kettle')", rows)


def append_requests(log_path: Path, product_ids: Iterable[int]) -> None:
    prefix = time.strftime('192.0.2.1 - - [%d/%b/%Y:%T +0000] "GET /product/', time.gmtime())
    with log_path.open("a") as log:
        log.write("".join(f'{prefix}{product_id} HTTP/1.1" 200 512 "-" "Mozilla/5.0"\n' for product_id in product_ids))


def write_soak_minute(log_path: Path, unique_ids: Iterator[int]) -> None:
    """Rotates the log and writes for one minute. Half of the requests are for planned ids, half for unique ids."""
    log_path.replace(log_path.with_suffix(".log.1"))
    half_count = SOAK_LINES_PER_SECOND // SOAK_WRITES_PER_SECOND // 2
    start = time.perf_counter()
    for index in range(60 * SOAK_WRITES_PER_SECOND):
        time.sleep(max(0, start + index / SOAK_WRITES_PER_SECOND - time.perf_counter()))
        planned_ids = random.choices(range(PLANNED_KEY_COUNT), k=half_count)
        append_requests(log_path, [*planned_ids, *itertools.islice(unique_ids, half_count)])


def measure_reload_seconds(redis: RedisServer) -> float:
    def is_reloaded() -> bool:
        # An entry gets its full TTL only when it has been verified.
        last_key = f"product:{PLANNED_KEY_COUNT - 1}"
        return bool(redis.client.dbsize() >= PLANNED_KEY_COUNT and redis.client.ttl(last_key) > 3600)

    return wait_until(is_reloaded)


def measure_spike_seconds(redis: RedisServer, log_path: Path, product_id: int) -> float:
    append_requests(log_path, [product_id] * SPIKE_REQUEST_COUNT)
    return wait_until(lambda: redis.client.exists(f"product:{product_id}"))


def measure_idle_cpu_share(pid: int) -> float:
    initial_cpu_seconds = read_resource_usage(pid).cpu_seconds
    time.sleep(IDLE_SECONDS)
    return (read_resource_usage(pid).cpu_seconds - initial_cpu_seconds) / IDLE_SECONDS


def run_soak_test(pid: int, redis: RedisServer, log_path: Path, minutes: int) -> None:
    unique_ids = itertools.count(10**9)
    initial_cpu_seconds = read_resource_usage(pid).cpu_seconds
    megabytes = []
    for _ in range(minutes):
        write_soak_minute(log_path, unique_ids)
        megabytes.append(f"{read_resource_usage(pid).resident_megabytes:.0f}")
    cpu_share = (read_resource_usage(pid).cpu_seconds - initial_cpu_seconds) / 60 / minutes
    label = f"MB after each minute of {SOAK_LINES_PER_SECOND:,} lines a second, rotated each minute"
    print_row(label, ", ".join(megabytes))
    print_row("Meanwhile, of one core", f"{cpu_share:.1%}")
    spike_seconds = measure_spike_seconds(redis, log_path, PLANNED_KEY_COUNT + 2)
    print_row("A surge at the end is in Redis after", f"{spike_seconds:.1f} s")


def benchmark_watch(context: BenchmarkContext, soak_minutes: int = 0) -> None:
    print_table_header("The watcher", "What", "Figure")
    log_path = context.scratch_directory / "access.log"
    port = find_free_port()
    create_database(context.scratch_directory / "shop.db", 2 * PLANNED_KEY_COUNT)
    append_requests(log_path, range(PLANNED_KEY_COUNT))
    with ExitStack() as redis_scope:
        redis = redis_scope.enter_context(start_redis(port=port))
        job = context.write_job(JOB_TEMPLATE.format(redis_url=redis.url))
        context.run_preheat("run", job)
        with start_process(context.binary, "watch", job) as watcher:
            time.sleep(2)
            print_row("Idle, of one core", f"{measure_idle_cpu_share(watcher.pid):.2%}")

            redis.client.flushall()
            reload_seconds = measure_reload_seconds(redis)
            print_row(f"{PLANNED_KEY_COUNT:,} keys back and verified after FLUSHALL", f"{reload_seconds:.1f} s")

            time.sleep(3)
            redis_scope.close()
            redis = redis_scope.enter_context(start_redis(port=port))
            print_row("The same after a restart", f"{measure_reload_seconds(redis):.1f} s")

            spike_seconds = measure_spike_seconds(redis, log_path, PLANNED_KEY_COUNT + 1)
            print_row(f"A key with {SPIKE_REQUEST_COUNT:,} requests is in Redis after", f"{spike_seconds:.1f} s")

            if soak_minutes:
                run_soak_test(watcher.pid, redis, log_path, soak_minutes)
            check_condition(watcher.poll() is None, f"`preheat watch` exited with code {watcher.returncode}")


def measure_refresh(context: BenchmarkContext, redis: RedisServer) -> RefreshMeasurement:
    """Loads entries with a TTL of 10 minutes. A watcher whose TTL is 24 hours then refreshes them at its start."""
    job_text = JOB_TEMPLATE.format(redis_url=redis.url)
    redis.client.flushall()
    context.delete_store()
    context.run_preheat("run", context.write_job(job_text.replace("'24h'", "'10m'")))
    command: list[str | Path] = [context.binary, "watch", context.write_job(job_text), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        timer = threading.Timer(REFRESH_TIMEOUT_SECONDS, watcher.terminate)
        timer.start()
        try:
            events = map(json.loads, watcher.stdout or [])
            check_condition(next(events)["event"] == "watching", "expected the event `watching`")
            start = time.perf_counter()
            event: dict[str, Any] = next(events, {"event": "timeout"})
            measurement = RefreshMeasurement(time.perf_counter() - start, read_resource_usage(watcher.pid))
        finally:
            timer.cancel()
            watcher.terminate()
    is_complete = event["event"] == "refreshed" and event["load"]["renewed"] == REFRESHED_KEY_COUNT
    check_condition(is_complete, f"expected a refresh of {REFRESHED_KEY_COUNT} keys, got {event}")
    return measurement


def benchmark_refresh(context: BenchmarkContext) -> None:
    title = f"The watcher's refresh of {REFRESHED_KEY_COUNT:,} keys from SQLite, including `settle`"
    print_table_header(title, "Time", "Keys a second", "The watcher's CPU", "Its memory")
    create_database(context.scratch_directory / "shop.db", REFRESHED_KEY_COUNT)
    append_requests(context.scratch_directory / "access.log", range(REFRESHED_KEY_COUNT))
    with start_redis() as redis:
        measurements = [measure_refresh(context, redis) for _ in range(context.round_count)]
    median = sorted(measurements, key=lambda measurement: measurement.seconds)[len(measurements) // 2]
    print_row(
        f"{median.seconds:.2f} s",
        f"{REFRESHED_KEY_COUNT / median.seconds:,.0f}",
        f"{median.usage.cpu_seconds:.2f} s",
        f"{median.usage.resident_megabytes:.0f} MB",
    )
