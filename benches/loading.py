"""`load`: its throughput against a conventional bulk load, and its effect on other clients' latency."""

import os
import random
import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness import (
    BENCHES_DIRECTORY,
    BenchmarkContext,
    Measurement,
    Runner,
    check_condition,
    format_ratio,
    measure_command,
    print_row,
    print_table_header,
)
from servers import (
    MariadbServer,
    RedisServer,
    start_mariadb,
    start_postgres,
    start_process,
    start_redis,
    start_redis_cluster,
)

JOB_TEMPLATE = """store = 'store'
logs = {{ paths = ['ids.csv'], max_age = 'off' }}
rank = {{ method = 'last', coverage = 1.0 }}
database.url = '{database_url}'
redis.url = '{redis_url}'
redis.max_memory = '16GiB'
[[cache]]
name = 'product'
fields = {{ id = 'id:int' }}
sql = 'SELECT id, name, price, stock, descr FROM product WHERE id IN (:id)'
key = 'product:{{id}}'
ttl = '24h'
"""
BASELINE = "sql_pipe.sh"
REPORTED_PERMILLES = [500, 990, 999]
WRITER_SQL = """BEGIN NOT ATOMIC WHILE NOT EXISTS (SELECT 1 FROM stop_request) DO
  SET @id = 1 + FLOOR(RAND() * 2000000); UPDATE product SET stock = stock + 1 WHERE id = @id; DO SLEEP(0.01);
END WHILE; END"""


@dataclass(frozen=True)
class LoadCase:
    key_count: int
    database_url: str
    nodes: list[RedisServer]
    # If it is set, the job reaches the first node through it.
    proxy_port: int = 0
    cache_settings: str = ""
    expected_outcomes: tuple[str, ...] = ("written",)


def get_id_list_path(context: BenchmarkContext) -> Path:
    return context.scratch_directory / "ids"


def build_plan(context: BenchmarkContext, key_count: int, max_id: int = 2_000_000) -> None:
    """Writes `key_count` random ids as a plan for preheat and as a list for the baseline."""
    product_ids = random.Random(1).sample(range(1, max_id + 1), key_count)
    get_id_list_path(context).write_text("".join(f"{product_id}\n" for product_id in product_ids))
    # Hit counts differ, so that the plan is not in primary key order.
    events = (
        f"1772323200,{product_id}\n" * int((key_count / rank) ** 0.6) for rank, product_id in enumerate(product_ids, 1)
    )
    (context.scratch_directory / "ids.csv").write_text("time,id\n" + "".join(events))
    context.delete_store()
    job = context.write_job(JOB_TEMPLATE.format(database_url="", redis_url=""))
    context.run_preheat("ingest", job)
    context.run_preheat("rank", job)


def measure_load(context: BenchmarkContext, case: LoadCase) -> Measurement:
    if case.expected_outcomes != ("renewed",):
        for node in case.nodes:
            node.client.flushall()
        # Otherwise each round would also read and compact the records of the rounds before it.
        shutil.rmtree(context.store_directory / "_state", ignore_errors=True)
    redis_url = f"redis://127.0.0.1:{case.proxy_port or case.nodes[0].port}"
    job_text = JOB_TEMPLATE.format(database_url=case.database_url, redis_url=redis_url)
    measurement = context.run_preheat("load", context.write_job(job_text + case.cache_settings))
    counts = measurement.output["load"]
    actual_count = sum(counts[outcome] for outcome in case.expected_outcomes)
    check_condition(actual_count == case.key_count, f"expected {case.key_count} {case.expected_outcomes}: {counts}")
    return measurement


def measure_baseline(
    context: BenchmarkContext, key_count: int, mariadb: MariadbServer, redis: RedisServer
) -> Measurement:
    redis.client.flushall()
    script = BENCHES_DIRECTORY / BASELINE
    measurement = measure_command(script, get_id_list_path(context), str(mariadb.port), str(redis.port))
    check_condition(redis.client.dbsize() == key_count, f"{BASELINE} did not write {key_count} keys")
    return Measurement(measurement.seconds)


@contextmanager
def start_writer(mariadb: MariadbServer) -> Iterator[None]:
    """Commits an update of a random row about every 10 ms."""
    mariadb.execute_sql("CREATE OR REPLACE TABLE shop.stop_request (id INT)")
    with start_process(*mariadb.client_command, "--delimiter=//", "-e", WRITER_SQL, "shop") as process:
        yield
        check_condition(process.poll() is None, "the concurrent writer has exited")
        mariadb.execute_sql("INSERT INTO shop.stop_request VALUES (1)")
        process.wait()


def print_comparison(results: dict[str, Measurement], case: str, baseline: str) -> None:
    print_row(case, results[case], baseline, results[baseline], format_ratio(results[baseline], results[case]))


def benchmark_load(context: BenchmarkContext) -> None:
    print_table_header("Rows to Redis", "Load", "preheat", "Against", "Its time", "Ratio")
    with start_mariadb() as mariadb, start_redis() as redis:

        def compare_with_baseline(key_count: int, cases: dict[str, LoadCase]) -> None:
            runners: dict[str, Runner] = {BASELINE: partial(measure_baseline, context, key_count, mariadb, redis)}
            runners |= {name: partial(measure_load, context, case) for name, case in cases.items()}
            results = context.measure_interleaved(runners)
            for name in cases:
                print_comparison(results, name, BASELINE)

        def build_cases(name: str, key_count: int) -> dict[str, LoadCase]:
            case = LoadCase(key_count, mariadb.url, [redis])
            return {f"{name}, immutable": replace(case, cache_settings="immutable = true"), name: case}

        build_plan(context, 1_000_000)
        million = LoadCase(1_000_000, mariadb.url, [redis])
        with start_postgres() as postgres_url, start_redis_cluster() as nodes:
            variants = {
                "the same again, renewing": replace(million, expected_outcomes=("renewed",)),
                "from PostgreSQL": replace(million, database_url=postgres_url),
                "into three masters": replace(million, nodes=nodes),
            }
            compare_with_baseline(1_000_000, build_cases("1,000,000 rows", 1_000_000) | variants)
        with start_writer(mariadb):
            busy_case = replace(million, expected_outcomes=("written", "changed"))
            compare_with_baseline(1_000_000, {"under a concurrent writer": busy_case})

        build_plan(context, 10_000)
        compare_with_baseline(10_000, build_cases("10,000 rows", 10_000))

        mariadb.execute_sql("UPDATE shop.product SET descr = REPEAT(MD5(id), 250) WHERE id <= 100000")
        build_plan(context, 50_000, max_id=100_000)
        compare_with_baseline(50_000, build_cases("50,000 rows of 8 KB", 50_000))


def benchmark_many_keys(context: BenchmarkContext) -> None:
    """One run, for its memory."""
    key_count = 5_000_000
    print_table_header(f"A load of {key_count:,} keys", "Outcome", "preheat")
    build_plan(context, key_count, max_id=key_count)
    with start_mariadb() as mariadb, start_redis() as redis:
        new_rows = f"SELECT seq, 'Product', 1, 1, REPEAT(MD5(seq), 5) FROM seq_2000001_to_{key_count}"
        mariadb.execute_sql(f"USE shop; INSERT INTO product {new_rows}")
        for outcome in ("written", "renewed"):
            case = LoadCase(key_count, mariadb.url, [redis], expected_outcomes=(outcome,))
            print_row(outcome, measure_load(context, case))


def sample_latencies(redis: RedisServer, workload: Callable[[], object]) -> list[float]:
    """Sends a GET about once a millisecond while `workload` runs. Returns the latencies in milliseconds."""
    latencies = []
    with socket.create_connection(("127.0.0.1", redis.port)) as client, ThreadPoolExecutor() as pool:
        future = pool.submit(workload)
        while not future.done():
            start = time.perf_counter()
            client.sendall(b"GET missing\r\n")
            client.recv(64)
            latencies.append(1000 * (time.perf_counter() - start))
            time.sleep(0.001)
        future.result()
    return latencies


def write_resp_commands(id_list_path: Path) -> Path:
    """Precomputes SET commands like those that sql_pipe.sh sends."""
    resp_path = id_list_path.with_suffix(".resp")
    with resp_path.open("w") as output:
        for product_id in id_list_path.read_text().split():
            arguments = ["SET", f"product:{product_id}", product_id.ljust(240), "EX", "86400", "NX"]
            output.write("*6\r\n" + "".join(f"${len(argument)}\r\n{argument}\r\n" for argument in arguments))
    return resp_path


def benchmark_latency(context: BenchmarkContext) -> None:
    print_table_header("A client's GETs while 1,000,000 keys are loaded", "Loader", "Median", "p99", "p99.9")
    all_cores = os.sched_getaffinity(0)
    redis_core = min(all_cores)
    loader_cores = ",".join(map(str, all_cores - {redis_core}))
    loader_prefix = ["taskset", "-c", loader_cores]
    build_plan(context, 1_000_000)
    resp_path = write_resp_commands(get_id_list_path(context))
    with start_mariadb() as mariadb:
        # As in production, Redis shares no core with the loader or the database.
        subprocess.check_output(["taskset", "-ap", "-c", loader_cores, str(mariadb.pid)])
        os.sched_setaffinity(0, {redis_core})
        with start_redis() as redis:
            # SCHED_IDLE lets the client preempt Redis on the core that they share.
            os.sched_setscheduler(redis.client.info()["process_id"], os.SCHED_IDLE, os.sched_param(0))
            job = context.write_job(JOB_TEMPLATE.format(database_url=mariadb.url, redis_url=redis.url))
            pipe_script = f"redis-cli -p {redis.port} --pipe <{resp_path}"
            loaders: dict[str, Callable[[], object]] = {
                "none": lambda: time.sleep(1),
                "redis-cli --pipe": lambda: measure_command(*loader_prefix, "sh", "-c", pipe_script),
                "preheat": lambda: context.run_preheat("load", job, command_prefix=loader_prefix),
            }
            latencies: dict[str, list[float]] = {name: [] for name in loaders}
            for name in list(loaders) * context.round_count:
                redis.client.flushall()
                latencies[name] += sample_latencies(redis, loaders[name])
        os.sched_setaffinity(0, all_cores)
    for name, samples in latencies.items():
        quantiles = statistics.quantiles(samples, n=1000)
        print_row(name, *(f"{quantiles[permille - 1]:.2f} ms" for permille in REPORTED_PERMILLES))
