"""`load` over a network: through proxies that delay the traffic to Redis and to the database."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from harness import BenchmarkContext, format_ratio, print_row, print_table_header
from inputs import compile_tool
from loading import LoadCase, build_plan, measure_load
from servers import find_free_port, is_port_open, start_mariadb, start_process, start_redis, wait_until

ROUND_TRIP_MILLIS = 20
BASELINE = "neither"


@dataclass(frozen=True)
class RoundTrips:
    redis_millis: int = 0
    database_millis: int = 0


CASES = {
    BASELINE: RoundTrips(),
    "Redis": RoundTrips(redis_millis=ROUND_TRIP_MILLIS),
    "the database": RoundTrips(database_millis=ROUND_TRIP_MILLIS),
    "both": RoundTrips(ROUND_TRIP_MILLIS, ROUND_TRIP_MILLIS),
}


@contextmanager
def start_delay_proxy(context: BenchmarkContext, server_port: int, round_trip_millis: int) -> Iterator[int]:
    """Yields the proxy's port."""
    port = find_free_port()
    with start_process(compile_tool(context, "delay_proxy"), str(port), str(server_port), str(round_trip_millis)):
        wait_until(partial(is_port_open, port))
        yield port


def benchmark_network(context: BenchmarkContext) -> None:
    """Every case goes through the proxies, so that their CPU time is the same in each."""
    print_table_header("Loads over a network", "Rows", f"{ROUND_TRIP_MILLIS} ms away", "preheat", "Against neither")
    with start_mariadb() as mariadb, start_redis() as redis, ExitStack() as proxies:

        def compare_delays(rows: str, key_count: int) -> None:
            runners = {}
            for name, delays in CASES.items():
                redis_port = proxies.enter_context(start_delay_proxy(context, redis.port, delays.redis_millis))
                database_port = proxies.enter_context(start_delay_proxy(context, mariadb.port, delays.database_millis))
                case = LoadCase(key_count, f"mysql://root@127.0.0.1:{database_port}/shop", [redis], redis_port)
                runners[name] = partial(measure_load, context, case)
            results = context.measure_interleaved(runners)
            for name, result in results.items():
                print_row(rows, name, result, "" if name == BASELINE else format_ratio(result, results[BASELINE]))

        build_plan(context, 200_000)
        compare_delays("200,000 of 240 bytes", 200_000)
        mariadb.execute_sql("UPDATE shop.product SET descr = REPEAT(MD5(id), 320) WHERE id <= 20000")
        build_plan(context, 20_000, max_id=20_000)
        compare_delays("20,000 of 10 KB", 20_000)
