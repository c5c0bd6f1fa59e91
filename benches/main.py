"""Benchmarks preheat against its peers, and prints the tables of docs/figures.md."""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cold_start
import commands
import loading
import network
import querying
import ranking
import replaying
import watching
from harness import BenchmarkContext

Suite = Callable[[BenchmarkContext], None]

DEFAULT_SUITES: dict[str, Suite] = {
    "peers": ranking.benchmark_peers,
    "formats": ranking.benchmark_formats,
    "costs": ranking.benchmark_unit_costs,
    "history": ranking.benchmark_history,
    "load": loading.benchmark_load,
    "network": network.benchmark_network,
    "latency": loading.benchmark_latency,
    "commands": commands.benchmark_commands,
    "queries": querying.benchmark_queries,
    "cold-start": cold_start.benchmark_cold_start,
    "watch": watching.benchmark_watch,
    "refresh": watching.benchmark_refresh,
}
LONG_SUITES: dict[str, Suite] = {
    "huge": ranking.benchmark_huge_input,
    "huge-commands": partial(commands.benchmark_commands, line_counts=(100_000_000,)),
    "many-keys": loading.benchmark_many_keys,
    "replay": replaying.benchmark_replay,
    "long-watch": partial(watching.benchmark_watch, soak_minutes=10),
}
ALL_SUITES = DEFAULT_SUITES | LONG_SUITES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    suites_help = f"by default {', '.join(DEFAULT_SUITES)}; also {', '.join(LONG_SUITES)}"
    parser.add_argument("suites", nargs="*", help=suites_help)
    parser.add_argument("--rounds", type=int, default=3, help="the number of runs for each median")
    parser.add_argument("--only", default="", help="run only the cases whose names contain this text")
    parser.add_argument("--inputs", type=Path, default=Path("var/bench"), help="the cache directory for generated logs")
    arguments = parser.parse_intermixed_args()
    if unknown_suites := set(arguments.suites) - set(ALL_SUITES):
        parser.error(f"unknown suite: {', '.join(unknown_suites)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    input_directory = arguments.inputs.resolve()
    input_directory.mkdir(parents=True, exist_ok=True)
    print(f"Medians of {arguments.rounds} runs, on {os.cpu_count()} cores. Inputs are cached in {input_directory}.")
    for name in arguments.suites or DEFAULT_SUITES:
        with TemporaryDirectory(dir=input_directory) as scratch_directory:
            context = BenchmarkContext(
                binary=arguments.binary.resolve(),
                input_directory=input_directory,
                scratch_directory=Path(scratch_directory),
                round_count=arguments.rounds,
                case_filter=arguments.only,
            )
            ALL_SUITES[name](context)


if __name__ == "__main__":
    main()
