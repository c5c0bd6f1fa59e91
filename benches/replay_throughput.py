"""`preheat replay` without a rate limit, beside curl at the same concurrency, against nginx alone."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

from applications import start_nginx
from harness import (
    BenchmarkContext,
    Measurement,
    Runner,
    check_condition,
    format_ratio,
    measure_command,
    print_row,
    print_table_header,
)

URL_COUNTS = [100, 1000, 30_000]
# With more URLs, a curl process for each would take minutes.
MAX_PROCESS_COUNT = 1000
CONCURRENCY = 4
MAX_RATE = 100_000
LOG_LINE = '192.0.2.1 - - [01/Mar/2026:11:00:07 +0000] "GET {} HTTP/1.1" 200 5\n'
PER_URL_CASE = "xargs, a curl for each URL"
BATCHED_CASE = "xargs, many URLs for each curl"
PARALLEL_CASE = "curl --parallel"
CURL_CASES = [PER_URL_CASE, BATCHED_CASE, PARALLEL_CASE]


def measure_checked(access_log_path: Path, paths: list[str], runner: Runner) -> Measurement:
    """Checks that nginx has answered each of `paths`."""
    access_log_path.write_text("")
    measurement = runner()
    logged_paths = {line.split()[6] for line in access_log_path.read_text().splitlines() if '" 200 ' in line}
    check_condition(logged_paths == set(paths), f"nginx answered {len(logged_paths)} of {len(paths)} URLs")
    return measurement


def build_runners(context: BenchmarkContext, url: str, paths: list[str]) -> dict[str, Runner]:
    log_path = context.scratch_directory / "past.log"
    log_path.write_text("".join(map(LOG_LINE.format, paths)))
    list_path = context.scratch_directory / "urls.txt"
    list_path.write_text("".join(f"{url}{path}\n" for path in paths))
    config_path = context.scratch_directory / "curl.conf"
    config_path.write_text("".join(f"url = {url}{path}\n" for path in paths))

    options = [f"--url={url}", f"--top={len(paths)}", f"--rate={MAX_RATE}", f"--concurrency={CONCURRENCY}"]
    curl = ["curl", "--silent", "--fail", "--noproxy", "*"]
    run_xargs: Callable[..., Measurement] = partial(measure_command, "xargs", "-a", list_path, f"-P{CONCURRENCY}")
    parallel_options = ["--parallel", "--parallel-immediate", "--parallel-max", str(CONCURRENCY)]
    runners: dict[str, Runner] = {
        "preheat": partial(context.run_preheat, "replay", log_path, "--match=/p/{id:int}", *options),
        BATCHED_CASE: partial(run_xargs, f"-n{math.ceil(len(paths) / CONCURRENCY)}", *curl),
        PARALLEL_CASE: partial(measure_command, *curl, *parallel_options, "--config", config_path),
    }
    if len(paths) <= MAX_PROCESS_COUNT:
        runners[PER_URL_CASE] = partial(run_xargs, "-n1", *curl)
    return runners


def benchmark_replay_throughput(context: BenchmarkContext) -> None:
    print_table_header(f"A replay beside curl, on {CONCURRENCY} connections", "URLs", "preheat", *CURL_CASES, "Ratio")
    access_log_path = context.scratch_directory / "access.log"
    with start_nginx(context.scratch_directory, "return 200 page;") as port:
        for url_count in URL_COUNTS:
            paths = [f"/p/{number}" for number in range(url_count)]
            runners = build_runners(context, f"http://127.0.0.1:{port}", paths)
            results = context.measure_interleaved(
                {name: partial(measure_checked, access_log_path, paths, runner) for name, runner in runners.items()}
            )
            preheat = results.pop("preheat")
            speedup = format_ratio(min(results.values(), key=lambda result: result.seconds), preheat)
            print_row(f"{url_count:,}", preheat, *(results.get(case, "") for case in CURL_CASES), speedup)
