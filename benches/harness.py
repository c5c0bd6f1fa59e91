"""Measures a program's wall time and peak memory, and prints the results as Markdown tables."""

import json
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

BENCHES_DIRECTORY = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_megabytes: float = 0
    output: Any = None
    # For a median, the time of each round.
    round_seconds: tuple[float, ...] = ()

    def __str__(self) -> str:
        duration = f"{1000 * self.seconds:.0f} ms" if self.seconds < 0.5 else f"{self.seconds:.2f} s"
        return f"{duration}, {self.peak_megabytes:,.0f} MB" if self.peak_megabytes else duration


Runner = Callable[[], Measurement]


def measure_command(*command: str | Path, exit_codes: Sequence[int] = (0,), cwd: Path | None = None) -> Measurement:
    """Runs `command`, which must exit with one of `exit_codes`. The output is its stdout."""
    # A child's peak RSS starts at its parent's, so the small `time` process is the direct parent.
    with NamedTemporaryFile("r") as peak_file:
        start = time.perf_counter()
        process = subprocess.run(["time", "-q", "-f%M", "-o", peak_file.name, *command], capture_output=True, cwd=cwd)
        seconds = time.perf_counter() - start
        if process.returncode not in exit_codes:
            output = (process.stdout + process.stderr).decode()
            raise RuntimeError(f"{command} exited with code {process.returncode}: {output}")
        return Measurement(seconds, int(peak_file.read()) / 1000, process.stdout)


def summarize_samples(samples: Sequence[Measurement]) -> Measurement:
    """Returns the median time, the maximum memory and the last output."""
    return Measurement(
        seconds=statistics.median(sample.seconds for sample in samples),
        peak_megabytes=max(sample.peak_megabytes for sample in samples),
        output=samples[-1].output,
        round_seconds=tuple(sample.seconds for sample in samples),
    )


@dataclass(frozen=True)
class BenchmarkContext:
    binary: Path
    # Caches the generated inputs between runs.
    input_directory: Path
    # Deleted after each suite.
    scratch_directory: Path
    round_count: int
    case_filter: str

    @property
    def job_path(self) -> Path:
        return self.scratch_directory / "job.toml"

    @property
    def store_directory(self) -> Path:
        return self.scratch_directory / "store"

    def run_preheat(self, *arguments: str | Path, command_prefix: Sequence[str] = ()) -> Measurement:
        """Measures one command. The output is its parsed JSON."""
        measurement = measure_command(*command_prefix, self.binary, *arguments, "--json")
        return replace(measurement, output=json.loads(measurement.output))

    def measure_interleaved(self, runners: Mapping[str, Runner]) -> dict[str, Measurement]:
        """Returns each runner's median. Runners alternate, so that background load affects all of them equally."""
        samples: dict[str, list[Measurement]] = {name: [] for name in runners}
        for _ in range(self.round_count):
            for name, runner in runners.items():
                os.sync()
                samples[name].append(runner())
        return {name: summarize_samples(samples[name]) for name in runners}

    def measure_median(self, runner: Runner) -> Measurement:
        return self.measure_interleaved({"runner": runner})["runner"]

    def is_case_selected(self, case: str) -> bool:
        return self.case_filter in case

    def write_job(self, text: str) -> Path:
        self.job_path.write_text(text)
        return self.job_path

    def delete_store(self) -> None:
        shutil.rmtree(self.store_directory, ignore_errors=True)


def check_condition(condition: bool, message: str) -> None:
    if not condition:
        raise SystemExit(f"The results are invalid, because a correctness check failed: {message}")


def format_ratio(numerator: Measurement, denominator: Measurement) -> str:
    """Formats the median and the range of the ratios of two interleaved runners' times in the same round."""
    ratios = [left / right for left, right in zip(numerator.round_seconds, denominator.round_seconds, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_table_header(title: str, *column_names: str) -> None:
    print(f"\n### {title}\n")
    print_row(*column_names)
    print_row(*["---"] * len(column_names))
