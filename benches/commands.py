"""Every command on a sample shop."""

from functools import partial
from pathlib import Path

from harness import BenchmarkContext, Measurement, measure_command, print_row, print_table_header
from inputs import generate_shop
from servers import RedisServer, start_redis

LOG_LINE = '192.0.2.1 - - [01/Mar/2026:11:00:07 +0000] "GET /product/7 HTTP/1.1" 200 5'
# Exit code 3 is success with a warning.
SUCCESS_EXIT_CODES = (0, 3)


def write_shop_job(context: BenchmarkContext, shop: Path, redis: RedisServer) -> Path:
    """Copies the shop's job into the scratch directory, and deletes the previous store."""
    context.delete_store()
    text = (shop / "job.toml").read_text()
    text = text.replace("${REDIS_URL}", redis.url)
    text = text.replace("logs/access.log*", f"{shop}/logs/access.log*")
    text = text.replace("shop.db", f"{shop}/shop.db")
    return context.write_job(text)


def measure_unload(context: BenchmarkContext, job: Path) -> Measurement:
    measure_command(context.binary, "load", job, exit_codes=SUCCESS_EXIT_CODES)
    return context.run_preheat("unload", job)


def measure_commands(context: BenchmarkContext, line_count: int) -> dict[str, Measurement]:
    shop = generate_shop(context, line_count=line_count, day_count=14, id_count=max(line_count // 50, 1000))
    output = context.scratch_directory / "output"
    with start_redis() as redis:
        job = write_shop_job(context, shop, redis)
        first_run = context.run_preheat("run", job)
        cases: dict[str, list[str | Path]] = {
            "run, nothing new": ["run", job],
            "ingest, nothing new": ["ingest", job],
            "rank, nothing new": ["rank", job],
            "--help": ["--help"],
            "explain": ["explain", job, LOG_LINE],
            "init": ["init", f"{shop}/logs/*"],
            "check": ["check", job],
            "status": ["status", job],
            "audit": ["audit", job],
            "query, one key's history": ["query", job, "SELECT * FROM counts WHERE id = '7920'"],
            "query, all events by status": ["query", job, "SELECT status, count(*) FROM events GROUP BY status"],
            "query, all counts to CSV": ["query", job, "SELECT * FROM counts", "--format=csv", "-o", output],
            "top": ["top", f"{shop}/logs/*"],
            "backtest": ["backtest", job],
            "simulate": ["simulate", job],
            "report": ["report", job, "-o", output],
            "repair": ["repair", job],
        }
        runners = {
            case: partial(measure_command, context.binary, *arguments, exit_codes=SUCCESS_EXIT_CODES)
            for case, arguments in cases.items()
            if context.is_case_selected(case)
        }
        results = {"run, the first": first_run} | context.measure_interleaved(runners)
        if context.is_case_selected("unload"):
            results["unload"] = context.measure_median(partial(measure_unload, context, job))
        return results


def benchmark_commands(context: BenchmarkContext, line_counts: tuple[int, ...] = (10_000, 10_000_000)) -> None:
    columns = [measure_commands(context, line_count) for line_count in line_counts]
    print_table_header("Each command", "Command", *(f"{line_count:,} lines" for line_count in line_counts))
    for case in columns[0]:
        print_row(case, *(column[case] for column in columns))
