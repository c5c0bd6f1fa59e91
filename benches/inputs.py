"""Seeded logs, generated on first use and cached."""

import math
import shutil
import subprocess
import zlib
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path

from harness import BENCHES_DIRECTORY, BenchmarkContext

LOG_DAY_COUNT = 7
LOG_SEED = 1


@dataclass(frozen=True)
class LogSpec:
    line_count: int = 10_000_000
    id_count: int = 2_000_000
    skew: float = 0.9
    style: str = "combined"
    file_count: int = 1
    compress_command: str = ""


def _get_cached_directory(context: BenchmarkContext, name: str, generate: Callable[[Path], object]) -> Path:
    """Calls `generate` with an empty directory, unless an earlier run has completed the input `name`."""
    directory = context.input_directory / name
    if not directory.exists():
        staging_directory = context.input_directory / "staging"
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(parents=True)
        generate(staging_directory)
        staging_directory.rename(directory)
    return directory


def _run_shell(script: str, directory: Path) -> None:
    subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=directory, check=True)


def compile_tool(context: BenchmarkContext, name: str) -> Path:
    """Compiles benches/NAME.rs, unless that version is cached. Returns the executable."""
    source = BENCHES_DIRECTORY / f"{name}.rs"
    command = ["rustc", "-O", "--edition=2024", str(source)]
    cache_name = f"{name}-{zlib.crc32(source.read_bytes()):08x}"
    return _get_cached_directory(context, cache_name, lambda output: subprocess.check_call(command, cwd=output)) / name


def fill_page_cache(directory: Path) -> None:
    _run_shell("cat -- * >/dev/null", directory)


def generate_logs(context: BenchmarkContext, spec: LogSpec) -> Path:
    """Returns a directory with one week of requests."""
    generator = compile_tool(context, "make_log")
    lines_per_file = math.ceil(spec.line_count / spec.file_count)
    if spec.file_count == 1:
        # Some styles add a header line.
        lines_per_file += 1
    script = f"'{generator}' {spec.line_count} {LOG_DAY_COUNT} {spec.id_count} {spec.skew} {LOG_SEED} {spec.style}"
    script += f" | split -a4 -d -l {lines_per_file} --additional-suffix .log"
    if spec.compress_command:
        script += f"; ls | xargs -P0 -n1 {spec.compress_command}"
    name = "-".join(map(str, astuple(spec))).split(" ")[0]
    directory = _get_cached_directory(context, name, lambda destination: _run_shell(script, destination))
    fill_page_cache(directory)
    return directory


def generate_shop(context: BenchmarkContext, *, line_count: int, day_count: int, id_count: int) -> Path:
    """Returns a directory written by `preheat sample`, with every log gzipped."""

    def write_shop(destination: Path) -> None:
        options = [f"--lines={line_count}", f"--days={day_count}", f"--ids={id_count}", "--end=2026-03-31"]
        context.run_preheat("sample", destination, *options)
        _run_shell("ls access.log access.log.1 | xargs -P0 -n1 gzip -1", destination / "logs")

    directory = _get_cached_directory(context, f"shop-{line_count}-{day_count}-{id_count}", write_shop)
    fill_page_cache(directory / "logs")
    return directory
