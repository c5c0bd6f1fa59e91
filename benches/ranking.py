"""`ingest` and `rank`: against other engines, in every log format, and as the history grows."""

import json
import os
import shutil
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import duckdb
from harness import (
    BENCHES_DIRECTORY,
    BenchmarkContext,
    Measurement,
    check_condition,
    format_ratio,
    measure_command,
    print_row,
    print_table_header,
)
from inputs import LogSpec, generate_logs, generate_shop

PEER_ENGINES = ["polars", "clickhouse", "duckdb"]
PEER_COLUMNS = ["Input", "preheat", "Polars", "ClickHouse", "DuckDB", "Ratio", "With the forecast"]
PEER_CASES = {
    "plain": LogSpec(),
    "gzip, 7 files": LogSpec(file_count=7, compress_command="gzip"),
    "JSON lines": LogSpec(style="json"),
    "CSV": LogSpec(style="csv"),
    "steep skew": LogSpec(skew=1.3),
    "long text ids": LogSpec(style="slugs"),
    "mostly unique ids": LogSpec(id_count=1_000_000_007, skew=0.1),
    "twenty routes": LogSpec(style="routes"),
    "1,000 files": LogSpec(file_count=1000),
    "10,000 lines": LogSpec(line_count=10_000),
}
MAX_CONTENDER_SLOWDOWN = 1.2
RANKING_METHODS = ["last", "forecast"]
STYLES = [
    *("combined", "json", "caddy", "csv", "w3c", "haproxy", "envoy", "alb", "monitor", "syslog", "docker", "cri"),
    *("logfmt", "heroku", "s3", "squid", "gin", "rails", "uwsgi", "gcp", "journald"),
]
NGINX_FORMAT = (
    '$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent"'
)
LINE_REGEX = r'^\S+ \S+ \S+ \[(?<time>[^]]+)\] "(?<request>[^"]*)" (?<status>\d+) (?<bytes>\d+)'


@dataclass(frozen=True)
class FormatCase:
    spec: LogSpec
    log_settings: str = ""


@dataclass(frozen=True)
class TotalCost:
    core_seconds: float
    store_bytes: int
    key_count: int

    def __sub__(self, other: "TotalCost") -> "TotalCost":
        return TotalCost(
            core_seconds=self.core_seconds - other.core_seconds,
            store_bytes=self.store_bytes - other.store_bytes,
            key_count=self.key_count - other.key_count,
        )


def get_routes(style: str) -> list[str]:
    match style:
        case "routes":
            return [f"GET /product{number}/{{id:int}}" for number in range(20)]
        case "slugs":
            return ["GET /product/{id}"]
        case "monitor":
            return ["product:{id:int}"]
        case _:
            return ["GET /product/{id:int}"]


def write_ranking_job(context: BenchmarkContext, logs: Path, style: str, method: str, log_settings: str = "") -> Path:
    routes = get_routes(style)
    caches = "".join(f"[[cache]]\nname = 'c{index}'\nmatch = '{route}'\n" for index, route in enumerate(routes))
    logs_table = f"[logs]\npaths = ['{logs}/*']\nkeep = ['query']\nmax_age = 'off'\n{log_settings}"
    return context.write_job(f"store = 'store'\n{logs_table}\n[rank]\nmethod = '{method}'\n{caches}")


def count_table_rows(context: BenchmarkContext, table: str) -> int:
    rows = context.run_preheat("query", context.job_path, f"SELECT count(*) AS row_count FROM {table}").output
    return int(rows[0]["row_count"])


def measure_ingest_and_rank(context: BenchmarkContext, job: Path) -> Measurement:
    """The output is the number of hot keys."""
    ingest = context.run_preheat("ingest", job)
    rank = context.run_preheat("rank", job)
    return Measurement(
        seconds=ingest.seconds + rank.seconds,
        peak_megabytes=max(ingest.peak_megabytes, rank.peak_megabytes),
        output=count_table_rows(context, "hot"),
    )


def measure_from_empty_store(
    context: BenchmarkContext, logs: Path, style: str, method: str, log_settings: str = ""
) -> Measurement:
    context.delete_store()
    # Otherwise the first commit's fsync would include the deletion.
    os.sync()
    return measure_ingest_and_rank(context, write_ranking_job(context, logs, style, method, log_settings))


def measure_peer(context: BenchmarkContext, engine: str, logs: Path, style: str) -> Measurement:
    log_glob = f"{logs}/*{next(logs.iterdir()).suffix}"
    script = BENCHES_DIRECTORY / "peers.py"
    directory = context.scratch_directory
    measurement = measure_command(sys.executable, script, engine, style, log_glob, "peer.parquet", cwd=directory)
    (directory / "peer.parquet").unlink()
    result = json.loads(measurement.output)
    return Measurement(result["seconds"], measurement.peak_megabytes, result["hot_count"])


def compare_with_peers(context: BenchmarkContext, case: str, logs: Path, style: str) -> None:
    runners = {method: partial(measure_from_empty_store, context, logs, style, method) for method in RANKING_METHODS}
    peer_runners = {engine: partial(measure_peer, context, engine, logs, style) for engine in PEER_ENGINES}
    results = {engine: runner() for engine, runner in peer_runners.items()}
    # A peer that is far from the fastest in a trial takes no part in the rounds.
    max_seconds = MAX_CONTENDER_SLOWDOWN * min(result.seconds for result in results.values())
    contenders = [engine for engine in PEER_ENGINES if results[engine].seconds <= max_seconds]
    results |= context.measure_interleaved(runners | {engine: peer_runners[engine] for engine in contenders})
    hot_counts = {result.output for result in results.values()}
    check_condition(len(hot_counts) == 1, f"the hot key counts for `{case}` differ: {results}")
    fastest_peer = min((results[engine] for engine in contenders), key=lambda result: result.seconds)
    ratios = [format_ratio(fastest_peer, results[method]) for method in RANKING_METHODS]
    print_row(case, results["last"], *(results[engine] for engine in PEER_ENGINES), *ratios)


def benchmark_peers(context: BenchmarkContext) -> None:
    print_table_header("Log to hot sets, 10 million lines", *PEER_COLUMNS)
    for case in filter(context.is_case_selected, PEER_CASES):
        spec = PEER_CASES[case]
        compare_with_peers(context, case, generate_logs(context, spec), spec.style)


def benchmark_huge_input(context: BenchmarkContext) -> None:
    print_table_header("Log to hot sets, 100 million lines", *PEER_COLUMNS)
    shop = generate_shop(context, line_count=100_000_000, day_count=14, id_count=2_000_000)
    compare_with_peers(context, "gzip, 14 files", shop / "logs", "combined")


def convert_to_parquet(csv_directory: Path, output_directory: Path) -> Path:
    output_directory.mkdir()
    duckdb.execute(f"COPY (FROM read_csv('{csv_directory}/*')) TO '{output_directory}/log.parquet'")
    return output_directory


def benchmark_formats(context: BenchmarkContext) -> None:
    print_table_header("Each format, 1 million lines", "Format", "ingest + rank", "Million lines a second")
    spec = LogSpec(line_count=1_000_000)
    cases = {style: FormatCase(replace(spec, style=style)) for style in STYLES}
    cases["nginx string"] = FormatCase(spec, f"nginx = '{NGINX_FORMAT}'")
    cases["regex"] = FormatCase(spec, f"regex = '{LINE_REGEX}'")
    cases["one gzip file"] = FormatCase(replace(spec, compress_command="gzip"))
    cases["one zstd file"] = FormatCase(replace(spec, compress_command="zstd -q --rm"))
    cases["one bzip2 file"] = FormatCase(replace(spec, compress_command="bzip2"))
    cases["Parquet"] = FormatCase(replace(spec, style="csv"))
    cases["one xz file"] = FormatCase(replace(spec, compress_command="xz -1"))
    hot_counts = set()
    for name in filter(context.is_case_selected, cases):
        case = cases[name]
        logs = generate_logs(context, case.spec)
        if name == "Parquet":
            logs = convert_to_parquet(logs, context.scratch_directory / "parquet")
        runner = partial(measure_from_empty_store, context, logs, case.spec.style, "last", case.log_settings)
        result = context.measure_median(runner)
        hot_counts.add(result.output)
        check_condition(len(hot_counts) == 1, f"the hot key count for `{name}` differs from the other formats'")
        print_row(name, result, f"{spec.line_count / 1e6 / result.seconds:.1f}")


def measure_total_cost(context: BenchmarkContext, spec: LogSpec) -> TotalCost:
    logs = generate_logs(context, spec)
    result = context.measure_median(partial(measure_from_empty_store, context, logs, spec.style, "forecast"))
    return TotalCost(
        core_seconds=result.seconds * len(os.sched_getaffinity(0)),
        store_bytes=sum(path.stat().st_size for path in context.store_directory.rglob("*.parquet")),
        key_count=count_table_rows(context, "counts"),
    )


def print_unit_cost(unit: str, cost: TotalCost, unit_count: int) -> None:
    print_row(unit, f"{1e6 * cost.core_seconds / unit_count:.2f} µs", f"{cost.store_bytes / unit_count:.1f} bytes")


def benchmark_unit_costs(context: BenchmarkContext) -> None:
    """A log with few ids gives the cost per line. The excess for a log with unique ids gives the cost per key."""
    print_table_header("Unit costs of ingest + rank, with the forecast", "For each", "Core time", "Store")
    spec = LogSpec(id_count=1009)
    plain_cost = measure_total_cost(context, spec)
    gzip_cost = measure_total_cost(context, replace(spec, file_count=8, compress_command="gzip"))
    excess_cost = measure_total_cost(context, PEER_CASES["mostly unique ids"]) - plain_cost
    print_unit_cost("line", plain_cost, spec.line_count)
    print_unit_cost("gzipped line", gzip_cost, spec.line_count)
    print_unit_cost("distinct key in a period", excess_cost, excess_cost.key_count)


def prepare_history(context: BenchmarkContext, shop_logs: Path, day_count: int) -> Path:
    """Saves a snapshot of a store with `day_count` days. Returns its log directory, with one more day added."""
    logs = context.scratch_directory / str(day_count)
    logs.mkdir()
    for age in range(1, day_count + 1):
        (logs / f"{age}.gz").symlink_to(shop_logs / f"access.log.{age}.gz")
    measure_from_empty_store(context, logs, "combined", "forecast")
    shutil.copytree(context.store_directory, logs.with_suffix(".store"))
    (logs / "0.gz").symlink_to(shop_logs / "access.log.gz")
    return logs


def measure_next_day(context: BenchmarkContext, logs: Path) -> Measurement:
    context.delete_store()
    shutil.copytree(logs.with_suffix(".store"), context.store_directory)
    os.sync()
    return measure_ingest_and_rank(context, write_ranking_job(context, logs, "combined", "forecast"))


def benchmark_history(context: BenchmarkContext) -> None:
    title = "One more day of 100,000 lines, with the forecast"
    print_table_header(title, "History", "ingest + rank", "Against a month")
    shop_logs = generate_shop(context, line_count=36_600_000, day_count=366, id_count=200_000) / "logs"
    runners = {
        case: partial(measure_next_day, context, prepare_history(context, shop_logs, day_count))
        for case, day_count in {"a month": 30, "a year": 365}.items()
    }
    results = context.measure_interleaved(runners)
    for case, result in results.items():
        print_row(case, result, f"{result.seconds / results['a month'].seconds:.2f}x")
