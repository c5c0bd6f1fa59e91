"""Converts a log to zstd Parquet and computes each day's 80% hot set on another engine, in its fastest known way.

usage: peers.py polars|duckdb|clickhouse STYLE 'LOG_GLOB' OUT.parquet
Prints JSON: the elapsed seconds, excluding start-up, and the number of hot (day, id) pairs.
"""

import json
import sys
import time
from dataclasses import asdict, dataclass

STRUCTURED_STYLES = ("csv", "json")


@dataclass(frozen=True)
class PeerResult:
    seconds: float
    hot_count: int


def get_product_prefix(style: str) -> str:
    return "/product" if style == "routes" else "/product/"


def run_polars(style: str, log_glob: str, output: str) -> PeerResult:
    import polars as pl
    from polars import col

    start = time.perf_counter()
    last_columns = {"status": pl.Int16, "bytes": pl.Int64, "referrer": pl.String, "agent": pl.String}
    if style in STRUCTURED_STYLES:
        schema = dict.fromkeys(["time", "client", "method", "path"], pl.String) | last_columns
        lines = (pl.scan_csv if style == "csv" else pl.scan_ndjson)(log_glob, schema=schema)
        events = lines.select("status", "bytes", "method", ts=col("time").str.to_datetime("%FT%TZ"), target="path")
    else:
        schema = dict.fromkeys(["ip", "ident", "user", "time", "zone", "request"], pl.String) | last_columns
        request = col("request").str.split_exact(" ", 1)
        events = pl.scan_csv(log_glob, separator=" ", has_header=False, schema=schema).select(
            "status",
            "bytes",
            ts=(col("time") + col("zone")).str.to_datetime("[%d/%b/%Y:%H:%M:%S%z]"),
            method=request.struct[0],
            target=request.struct[1],
        )
    prefix = get_product_prefix(style)
    is_product = (col("method") == "GET") & col("target").str.starts_with(prefix)
    product = col("target").str.strip_prefix(prefix).str.split_exact("?", 0).struct[0]
    events.with_columns(id=pl.when(is_product).then(product)).sink_parquet(
        output, compression="zstd", compression_level=1
    )
    counts = pl.scan_parquet(output).drop_nulls("id").group_by(col("ts").dt.date().alias("day"), "id").len("hits")
    group = ["day"]
    if style == "routes":
        counts = counts.with_columns(route=col("id").str.split_exact("/", 0).struct[0])
        group.append("route")
    preceding_hits = (col("hits").cum_sum() - col("hits")).over(group)
    ranked = counts.sort("day", "hits", "id", descending=[False, True, False])
    hot_count = ranked.filter(preceding_hits < 0.8 * col("hits").sum().over(group)).collect(engine="streaming").height
    return PeerResult(time.perf_counter() - start, hot_count)


HOT_COUNT_SQL = """select count(*) from (
  select sum(hits) over (partition by {group} order by hits desc, id rows unbounded preceding) - hits as preceding_hits,
         sum(hits) over (partition by {group}) as total
  from (select {day} as day, id, count(*) as hits from {events} where id is not null group by day, id)
) where preceding_hits < 0.8 * total"""


def run_duckdb(style: str, log_glob: str, output: str) -> PeerResult:
    import duckdb

    database = duckdb.connect(config={"preserve_insertion_order": False})
    database.sql("set enable_progress_bar = false")
    start = time.perf_counter()
    prefix = get_product_prefix(style)
    product = f"split_part(target[{len(prefix) + 1}:], '?', 1)"
    last_columns = "status: 'smallint', bytes: 'bigint', referrer: 'text', agent: 'text'"
    if style in STRUCTURED_STYLES:
        options = "header=true, auto_detect=false" if style == "csv" else "format='newline_delimited'"
        events = f"""select time as ts, method, path as target, status, bytes,
          case when method = 'GET' and starts_with(path, '{prefix}') then {product} end as id
        from read_{style}('{log_glob}', {options}, columns={{
          time: 'timestamp', client: 'text', method: 'text', path: 'text', {last_columns}}})"""
    else:
        events = f"""select strptime(t, '[%d/%b/%Y:%H:%M:%S') - to_hours(z[1:3]::int) as ts,
          split_part(r, ' ', 1) as method, split_part(r, ' ', 2) as target, status, bytes,
          case when starts_with(r, 'GET {prefix}') then {product} end as id
        from read_csv('{log_glob}', delim=' ', quote='"', escape='"', header=false, auto_detect=false, columns={{
          ip: 'text', a: 'text', b: 'text', t: 'text', z: 'text', r: 'text', {last_columns}}})"""
    database.sql(f"copy ({events}) to '{output}' (compression zstd, compression_level 1)")
    group = "day, split_part(id, '/', 1)" if style == "routes" else "day"
    hot_sql = HOT_COUNT_SQL.format(day="ts::date", group=group, events=f"'{output}'")
    hot_count = database.sql(hot_sql).fetchall()[0][0]
    return PeerResult(time.perf_counter() - start, hot_count)


def run_clickhouse(style: str, log_glob: str, output: str) -> PeerResult:
    import chdb

    chdb.query("select 1")
    start = time.perf_counter()
    prefix = get_product_prefix(style)
    product = f"substring(path(target), {len(prefix) + 1})"
    last_columns = "status UInt16, bytes UInt64, referrer String, agent String"
    if style in STRUCTURED_STYLES:
        events = f"""select parseDateTime(time, '%Y-%m-%dT%H:%i:%SZ', 'UTC') as ts, method, path as target, status,
          bytes, if(method = 'GET' and startsWith(path, '{prefix}'), {product}, NULL) as id
        from file('{log_glob}', {"CSVWithNames" if style == "csv" else "JSONEachRow"},
          'time String, client String, method String, path String, {last_columns}')
        settings"""
    else:
        events = f"""select parseDateTime(t, '[%d/%b/%Y:%H:%i:%S', 'UTC') - toInt32(substring(z, 1, 3)) * 3600 as ts,
          splitByChar(' ', r)[1] as method, splitByChar(' ', r)[2] as target, status, bytes,
          if(startsWith(r, 'GET {prefix}'), {product}, NULL) as id
        from file('{log_glob}', CSV, 'ip String, a String, b String, t String, z String, r String, {last_columns}')
        settings format_csv_delimiter = ' ', input_format_csv_allow_whitespace_or_tab_as_delimiter = 1,"""
    chdb.query(f"""insert into function file('{output}', Parquet) {events} engine_file_truncate_on_insert = 1,
        output_format_parquet_compression_method = 'zstd', output_format_compression_level = 1""")
    group = "day, substringIndex(id, '/', 1)" if style == "routes" else "day"
    hot_sql = HOT_COUNT_SQL.format(day="toDate(toDateTime(ts, 'UTC'))", group=group, events=f"file('{output}')")
    hot_count = int(str(chdb.query(hot_sql)))
    return PeerResult(time.perf_counter() - start, hot_count)


if __name__ == "__main__":
    engines = {"polars": run_polars, "duckdb": run_duckdb, "clickhouse": run_clickhouse}
    result = engines[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(asdict(result)))
