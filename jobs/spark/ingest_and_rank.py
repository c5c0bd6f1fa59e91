"""Runs `preheat ingest` on Spark's executors, sums the counts, and runs `preheat rank` on the candidate ids.

    spark-submit ingest_and_rank.py /shared/job.toml /shared/scratch

The binary, the job file, the logs, the store and the scratch directory must have the same path on every machine.
Ingest commits each line exactly once, so retried and speculative tasks are idempotent.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as f

EXIT_WARNING = 3
MAX_FILES_PER_TASK = 500
PERIOD_COLUMNS = ["cache", "start"]


def run_preheat(command: list[str]) -> Any:
    process = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=False)
    result = json.loads(process.stdout or "{}")
    if process.returncode not in (0, EXIT_WARNING):
        raise RuntimeError(result.get("error", f"preheat exited with code {process.returncode}"))
    return result


def ingest_logs(spark: SparkSession, command: list[str], log_paths: list[str]) -> list[Any]:
    """Returns each task's result."""

    def ingest_partition(path_groups: Iterable[list[str]]) -> Iterator[Any]:
        return (run_preheat([*command, *paths, "--no-merge"]) for paths in path_groups)

    task_count = max(2 * spark.sparkContext.defaultParallelism, len(log_paths) // MAX_FILES_PER_TASK + 1)
    task_count = min(task_count, len(log_paths))
    # `log_paths` is in descending order of size, so round-robin assignment balances the tasks.
    path_groups = [log_paths[index::task_count] for index in range(task_count)]
    return list(spark.sparkContext.parallelize(path_groups, task_count).mapPartitions(ingest_partition).collect())


def select_period_files(count_files: list[Any], cache: str, start: int) -> list[Any]:
    return [file for file in count_files if file["cache"] == cache and file["period"] == start]


def sum_counts(spark: SparkSession, store_url: str, count_files: list[Any]) -> DataFrame:
    def read_period(cache: str, start: int) -> DataFrame:
        paths = [f"{store_url}/{file['path']}" for file in select_period_files(count_files, cache, start)]
        counts = spark.read.schema("id string, hits long, recency long").parquet(*paths)
        return counts.select("id", "hits", "recency", f.lit(cache).alias("cache"), f.lit(start).alias("start"))

    periods = sorted({(file["cache"], file["period"]) for file in count_files})
    counts = reduce(DataFrame.unionAll, (read_period(cache, start) for cache, start in periods))
    return counts.groupBy(*PERIOD_COLUMNS, "id").agg(f.sum("hits").alias("hits"), f.sum("recency").alias("recency"))


def compute_period_totals(counts: DataFrame, cutoff_rule: dict[str, float]) -> DataFrame:
    """Returns each period's totals, and a lower bound on a hot id's hits. `rank` computes the exact threshold."""
    ((rule_name, rule_value),) = cutoff_rule.items()
    histogram = counts.groupBy(*PERIOD_COLUMNS, "hits").agg(f.count("*").alias("id_count"))
    bucket_hits = f.col("id_count") * f.col("hits")
    weight = bucket_hits if rule_name == "coverage" else f.col("id_count")
    period = Window.partitionBy(*PERIOD_COLUMNS)
    target_weight = f.lit(rule_value) if rule_name == "top" else rule_value * f.sum(weight).over(period)
    preceding_weight = f.sum(weight).over(period.orderBy(f.desc("hits"))) - weight
    histogram = histogram.withColumn("is_candidate", preceding_weight <= target_weight)
    return histogram.groupBy(*PERIOD_COLUMNS).agg(
        f.sum("id_count").alias("key_count"),
        f.sum(bucket_hits).alias("total_hits"),
        f.min(f.when(f.col("is_candidate"), f.col("hits"))).alias("min_hits"),
    )


def write_candidates(counts: DataFrame, totals: DataFrame, output_directory: Path) -> None:
    """Writes one file for each period, sorted by id."""
    candidates = counts.join(f.broadcast(totals), PERIOD_COLUMNS).where("hits >= min_hits")
    candidates = candidates.select(*PERIOD_COLUMNS, "id", "hits", "recency")
    candidates = candidates.repartition(*PERIOD_COLUMNS).sortWithinPartitions(*PERIOD_COLUMNS, "id")
    candidates.write.partitionBy(*PERIOD_COLUMNS).parquet(f"file://{output_directory}/candidates", compression="zstd")


def build_period_entry(totals_row: Any, count_files: list[Any], output_directory: Path) -> dict[str, Any]:
    (path,) = output_directory.glob(f"candidates/cache={totals_row.cache}/start={totals_row.start}/*.parquet")
    period_files = select_period_files(count_files, totals_row.cache, totals_row.start)
    return {
        "path": str(path),
        "bytes": path.stat().st_size,
        "cache": totals_row.cache,
        "period": totals_row.start,
        "rows": totals_row.key_count,
        "hits": totals_row.total_hits,
        "newest": max(file["newest"] for file in period_files),
    }


def write_rank_input(
    spark: SparkSession, store_url: str, cutoff_rule: dict[str, float], output_directory: Path
) -> None:
    """Writes the directory that `preheat rank --summed` reads."""
    manifest = json.loads(spark.read.text(f"{store_url}/manifest.json", wholetext=True).collect()[0][0])
    count_files = manifest["counts"]
    entries = []
    if count_files:
        counts = sum_counts(spark, store_url, count_files).persist()
        totals = compute_period_totals(counts, cutoff_rule).persist()
        write_candidates(counts, totals, output_directory)
        entries = [build_period_entry(row, count_files, output_directory) for row in totals.collect()]
    (output_directory / "totals.json").write_text(json.dumps({"store_version": manifest["version"], "counts": entries}))


def convert_to_hadoop_url(store: str) -> str:
    return store.replace("s3://", "s3a://") if "://" in store else f"file://{store}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", type=Path)
    parser.add_argument("scratch", type=Path, help="a directory that the driver and the executors share")
    parser.add_argument("--preheat", default="preheat", help="the path of the binary")
    arguments = parser.parse_args()
    job_path = str(arguments.job.resolve())
    ingest_command = [arguments.preheat, "ingest", job_path]
    listing = run_preheat([*ingest_command, "--list"])["list"]
    spark = SparkSession.builder.appName("preheat").getOrCreate()
    ingest_results = ingest_logs(spark, ingest_command, listing["files"])
    with TemporaryDirectory(dir=arguments.scratch.resolve()) as directory:
        write_rank_input(spark, convert_to_hadoop_url(listing["store"]), listing["rule"], Path(directory))
        rank_result = run_preheat([arguments.preheat, "rank", job_path, "--summed", directory])
    warnings = sorted({warning for result in [*ingest_results, rank_result] for warning in result["attention"]})
    print(json.dumps({"tasks": len(ingest_results), "rank": rank_result["rank"], "attention": warnings}))
    return EXIT_WARNING if warnings else 0


if __name__ == "__main__":
    sys.exit(main())
