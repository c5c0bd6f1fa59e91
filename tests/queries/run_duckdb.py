"""Reads a JSON list of queries from standard input, and prints DuckDB's rows for each over ./store, or its error."""

import datetime
import decimal
import json
import math
import sys

import duckdb

VIEW_COLUMNS = {
    "events": "* EXCLUDE (_source)",
    "counts": "period, cache, id, hits",
    "hot": "period, cache, id, hits, rank, share",
    "plan": "cache, id, rank, score, generation",
}


def convert_value(value):
    """Converts to JSON as `preheat query` does, but without the `Z` of a UTC time."""
    if isinstance(value, datetime.datetime):
        precision = "microseconds" if value.microsecond % 1000 else "milliseconds" if value.microsecond else "seconds"
        return value.replace(tzinfo=None).isoformat(timespec=precision)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, list | tuple):
        return [convert_value(item) for item in value]
    return value


def run_query(connection, sql):
    try:
        return convert_value(connection.execute(sql).fetchall())
    except duckdb.Error as error:
        return str(error)


def main():
    connection = duckdb.connect()
    connection.execute("SET timezone = 'UTC'")
    for table, columns in VIEW_COLUMNS.items():
        files = f"read_parquet('store/{table}/**/*.parquet', hive_partitioning = true, union_by_name = true)"
        connection.execute(f"CREATE VIEW {table} AS SELECT {columns} FROM {files}")
    json.dump([run_query(connection, sql) for sql in json.load(sys.stdin)], sys.stdout)


main()
