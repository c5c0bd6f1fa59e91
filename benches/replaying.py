"""`replay` at its defaults: its effect on the p99 latency of live traffic."""

import json
import os
import random
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto

from applications import Application, Cacheops, MediaWiki, Site, Wagtail, start_site
from harness import BenchmarkContext, check_condition, print_row, print_table_header
from live_client import ScheduledRequest, measure_latencies
from replay_throughput import benchmark_replay_throughput
from servers import wait_until

# The number of trials for each of `--rounds`. MediaWiki serves a tenth of the requests in a window.
TRIAL_COUNTS: dict[type[Application], int] = {Wagtail: 3, Cacheops: 3, MediaWiki: 9}
WINDOW_SECONDS = 2
# The ranges are disjoint, so the replay saves the live client no miss.
CACHED_PAGES = range(0, 10)
PLANNED_PAGES = range(10, 50)
UNCACHED_PAGES = range(50, 150)
MISS_FRACTION = 0.1
# The fraction of the machine's cores that live traffic occupies, unless its misses would outnumber UNCACHED_PAGES.
LIVE_UTILIZATION = 0.3
MAX_WINDOW_REQUEST_COUNT = round(len(UNCACHED_PAGES) / MISS_FRACTION)
CALIBRATION_REQUEST_COUNT = 60
BOOTSTRAP_SAMPLE_COUNT = 400


class Condition(Enum):
    BASELINE = auto()
    # Identical to BASELINE, so its difference is noise.
    CONTROL = auto()
    REPLAY = auto()


# The latencies of one schedule of requests, in a window for each condition.
Trial = dict[Condition, list[float]]


@dataclass(frozen=True)
class Experiment:
    context: BenchmarkContext
    site: Site
    # The keys that Redis has at the start of each window.
    initial_keys: set[bytes]

    def reset_cache(self) -> None:
        """Unlike a flush, this starts no holdoff."""
        if new_keys := set(self.site.redis.client.keys()) - self.initial_keys:
            self.site.redis.client.delete(*new_keys)

    @contextmanager
    def start_replay(self) -> Iterator[None]:
        """Runs the default job from its first response until the block exits."""
        log_path = self.site.access_log_path
        initial_size = log_path.stat().st_size
        job_path = self.site.write_default_job("past.log")
        command = [str(self.context.binary), "load", str(job_path), "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            try:
                wait_until(lambda: log_path.stat().st_size > initial_size or process.poll() is not None)
                yield
            finally:
                process.terminate()
            report = json.loads(process.communicate()[0])
        outcomes = report["replay"]["outcomes"]
        is_partial = outcomes["not_reached"] > 0 and outcomes["fetched"] + outcomes["not_reached"] == len(PLANNED_PAGES)
        check_condition(is_partial and not report["error"], f"the replay failed or ended within its window: {report}")

    def run_trial(self, schedule: list[ScheduledRequest], trial_index: int) -> Trial:
        """The order of the conditions rotates, so that a drift in the machine's speed affects all of them equally."""
        trial = {}
        conditions = list(Condition)
        offset = trial_index % len(conditions)
        for condition in conditions[offset:] + conditions[:offset]:
            self.reset_cache()
            with self.start_replay() if condition == Condition.REPLAY else nullcontext():
                trial[condition] = measure_latencies(self.site.port, schedule)
        return trial


def generate_schedule(site: Site, request_count: int, seed: int) -> list[ScheduledRequest]:
    """Returns one window of Poisson arrivals."""
    generator = random.Random(seed)
    miss_count = round(MISS_FRACTION * request_count)
    pages = generator.sample(UNCACHED_PAGES, miss_count) + generator.choices(CACHED_PAGES, k=request_count - miss_count)
    schedule = [ScheduledRequest(generator.uniform(0, WINDOW_SECONDS), path) for path in site.format_paths(pages)]
    return sorted(schedule, key=lambda request: request.offset_seconds)


def prepare_experiment(context: BenchmarkContext, site: Site) -> Experiment:
    # These requests also make each worker load its code.
    site.measure_queries(site.format_paths(PLANNED_PAGES))
    site.access_log_path.with_name("past.log").write_bytes(site.access_log_path.read_bytes())
    context.run_preheat("run", site.write_default_job("past.log"), "--dry-run")
    site.flush_cache()
    site.measure_queries(site.format_paths(CACHED_PAGES))
    return Experiment(context, site, set(site.redis.client.keys()))


def calibrate_request_count(site: Site) -> int:
    """Returns the number of requests in a window that gives LIVE_UTILIZATION."""
    paths = [request.path for request in generate_schedule(site, CALIBRATION_REQUEST_COUNT, seed=-1)]
    start = time.perf_counter()
    for path in paths:
        site.fetch_page(path)
    mean_seconds = (time.perf_counter() - start) / len(paths)
    request_count = LIVE_UTILIZATION * (os.cpu_count() or 1) * WINDOW_SECONDS / mean_seconds
    return min(round(request_count), MAX_WINDOW_REQUEST_COUNT)


def compute_p99(trials: Sequence[Trial], condition: Condition) -> float:
    return statistics.quantiles((latency for trial in trials for latency in trial[condition]), n=100)[-1]


def compute_change(trials: Sequence[Trial], condition: Condition) -> float:
    return compute_p99(trials, condition) / compute_p99(trials, Condition.BASELINE) - 1


def format_change(trials: list[Trial], condition: Condition) -> str:
    """Adds a 95% bootstrap interval. It resamples whole trials, because a window's latencies are correlated."""
    generator = random.Random(1)
    samples = (generator.choices(trials, k=len(trials)) for _ in range(BOOTSTRAP_SAMPLE_COUNT))
    quantiles = statistics.quantiles((compute_change(sample, condition) for sample in samples), n=40)
    return f"{compute_change(trials, condition):+.0%} ({quantiles[0]:+.0%} to {quantiles[-1]:+.0%})"


def print_trials(label: str, trials: list[Trial], replay_rate: float) -> None:
    request_count = sum(len(trial[Condition.BASELINE]) for trial in trials)
    print_row(
        label,
        f"{request_count:,}",
        f"{request_count / len(trials) / WINDOW_SECONDS:.0f}",
        f"{replay_rate:.1f}",
        f"{1000 * compute_p99(trials, Condition.BASELINE):.1f} ms",
        format_change(trials, Condition.CONTROL),
        format_change(trials, Condition.REPLAY),
    )


def select_hits(trial: Trial, schedule: list[ScheduledRequest], cached_paths: list[str]) -> Trial:
    indexes = [index for index, request in enumerate(schedule) if request.path in cached_paths]
    return {condition: [latencies[index] for index in indexes] for condition, latencies in trial.items()}


def benchmark_application(context: BenchmarkContext, application_class: type[Application]) -> None:
    trial_count = context.round_count * TRIAL_COUNTS[application_class]
    with start_site(application_class, UNCACHED_PAGES.stop) as site:
        experiment = prepare_experiment(context, site)
        request_count = calibrate_request_count(site)
        schedules = [generate_schedule(site, request_count, seed) for seed in range(trial_count)]
        trials = [experiment.run_trial(schedule, index) for index, schedule in enumerate(schedules)]
        # Each replay's first request precedes its window.
        replayed_count = site.access_log_path.read_text().count("preheat-warmer") - trial_count
    replay_rate = replayed_count / trial_count / WINDOW_SECONDS
    cached_paths = site.format_paths(CACHED_PAGES)
    hit_trials = [select_hits(trial, schedule, cached_paths) for trial, schedule in zip(trials, schedules, strict=True)]
    print_trials(application_class.__name__, trials, replay_rate)
    print_trials(f"{application_class.__name__}, only hits", hit_trials, replay_rate)


def benchmark_replay(context: BenchmarkContext) -> None:
    column_names = ["Samples", "Live requests a second", "Replayed a second", "p99", "Control", "During a replay"]
    print_table_header("Live traffic during a replay", "Application", *column_names)
    for application_class in TRIAL_COUNTS:
        if context.is_case_selected(application_class.__name__):
            benchmark_application(context, application_class)
    if context.is_case_selected("curl"):
        benchmark_replay_throughput(context)
