"""Ten typical queries on 10 million events, beside DuckDB on the same store."""

import time
from functools import partial
from pathlib import Path

import duckdb
from harness import BenchmarkContext, Measurement, check_condition, format_ratio, print_row, print_table_header
from inputs import generate_shop

EVENT_COUNT = 10_000_000
QUERIES = {
    "requests by status": "SELECT status, count(*) FROM events GROUP BY 1 ORDER BY 1",
    "busiest paths": "SELECT path, count(*) FROM events GROUP BY path ORDER BY count(*) DESC, path LIMIT 10",
    "requests by hour": "SELECT count(*), date_trunc('hour', ts) FROM events GROUP BY 2 ORDER BY 2",
    "one day's errors": "SELECT count(*) FROM events WHERE utc_date = '2026-03-25' AND status >= 400",
    "distinct paths by day": "SELECT count(DISTINCT path), utc_date FROM events GROUP BY 2 ORDER BY 2",
    "bytes, sum and p95": "SELECT sum(bytes), quantile_disc(bytes, 0.95) FROM events",
    "sections by regex": "SELECT regexp_extract(path, '^/(\\w+)', 1), count(*) FROM events GROUP BY 1 ORDER BY 1",
    "one key's history": "SELECT hits, period FROM counts WHERE cache = 'product' AND id = '7920' ORDER BY period",
    "each day's top three": """SELECT id, hits FROM counts
        QUALIFY row_number() OVER (PARTITION BY period ORDER BY hits DESC, id) <= 3 ORDER BY period, hits DESC, id""",
    "requests that the plan covers": "SELECT count(*) FROM events e JOIN plan p ON e.path = '/product/' || p.id",
}


def measure_duckdb(store_directory: Path, sql: str) -> Measurement:
    """Leaves out the start of the process and of the connection, which preheat's time includes."""
    with duckdb.connect() as connection:
        connection.execute("SET timezone = 'UTC'")
        start = time.perf_counter()
        for table in ("events", "counts", "plan"):
            if f" {table}" in sql:
                files = f"read_parquet('{store_directory}/{table}/**/*.parquet', hive_partitioning = true)"
                connection.execute(f"CREATE VIEW {table} AS SELECT * FROM {files}")
        rows = connection.execute(sql).fetchall()
        return Measurement(time.perf_counter() - start, output=rows)


def benchmark_queries(context: BenchmarkContext) -> None:
    shop = generate_shop(context, line_count=EVENT_COUNT, day_count=14, id_count=EVENT_COUNT // 50)
    job = context.write_job((shop / "job.toml").read_text().replace("logs/access.log", f"{shop}/logs/access.log"))
    context.run_preheat("ingest", job)
    context.run_preheat("rank", job)
    print_table_header("Queries", "Query", "preheat", "DuckDB", "Ratio")
    for case, sql in QUERIES.items():
        if not context.is_case_selected(case):
            continue
        results = context.measure_interleaved(
            {
                "preheat": partial(context.run_preheat, "query", job, sql),
                "DuckDB": partial(measure_duckdb, context.store_directory, sql),
            }
        )
        actual_values = [next(iter(row.values())) for row in results["preheat"].output]
        expected_values = [row[0] for row in results["DuckDB"].output]
        check_condition(actual_values == expected_values, f"the first column of `{case}` differs from DuckDB's")
        print_row(case, *results.values(), format_ratio(results["DuckDB"], results["preheat"]))
