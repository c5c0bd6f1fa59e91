"""The database queries of real applications in the day after a flush, for each way to warm their cache."""

import gzip
import re
from collections import Counter
from pathlib import Path

from applications import Application, Cacheops, Site, Wagtail, start_site
from harness import BenchmarkContext, print_row, print_table_header
from inputs import generate_shop

APPLICATION_CLASSES: list[type[Application]] = [Wagtail, Cacheops]
# The last day is measured, and the others are the history.
DAY_COUNT = 8
DAILY_LINE_COUNT = 600
ID_COUNT = 1000
EARLY_REQUEST_COUNT = 100
PRODUCT_PATTERN = re.compile(r'(?<="GET )/product/(\d+)\S*(?= HTTP/1.1" 200 )')


def read_daily_lines(shop: Path) -> list[list[str]]:
    """Returns each day's successful requests for a product, oldest day first."""
    names = [f"access.log.{age}.gz" for age in range(DAY_COUNT - 1, 0, -1)] + ["access.log.gz"]
    texts = [gzip.decompress((shop / "logs" / name).read_bytes()).decode() for name in names]
    return [list(filter(PRODUCT_PATTERN.search, text.splitlines(keepends=True))) for text in texts]


def list_product_ids(lines: list[str]) -> list[str]:
    return PRODUCT_PATTERN.findall("".join(lines))


def print_query_counts(site: Site, label: str, url_count: int, warming_count: int | None, paths: list[str]) -> None:
    early_count = site.measure_queries(paths[:EARLY_REQUEST_COUNT])
    total_count = early_count + site.measure_queries(paths[EARLY_REQUEST_COUNT:])
    warming_cell = "" if warming_count is None else f"{warming_count:,}"
    print_row(type(site.application).__name__, label, url_count, warming_cell, early_count, f"{total_count:,}")


def measure_site(context: BenchmarkContext, site: Site, days: list[list[str]], product_ids: list[str]) -> None:
    """The product at each index of `product_ids` becomes the page with that number."""
    path_by_id = dict(zip(product_ids, site.format_paths(range(len(product_ids))), strict=True))
    *past_days, paths = [[path_by_id[product_id] for product_id in list_product_ids(lines)] for lines in days]
    past_log = "".join(line for lines in days[:-1] for line in lines)
    past_log = PRODUCT_PATTERN.sub(lambda match: path_by_id[match[1]], past_log)
    site.access_log_path.with_name("past.log").write_text(past_log)

    site.flush_cache()
    print_query_counts(site, "cold", 0, None, paths)

    site.flush_cache()
    previous_day_paths = set(past_days[-1])
    site.measure_queries(previous_day_paths)
    print_query_counts(site, "never flushed", len(previous_day_paths), None, paths)

    site.flush_cache()
    job_path = site.write_default_job("past.log")
    # Neither setting changes the plan.
    job_path.write_text(f"logs.max_age = 'off'\n{job_path.read_text()}replay.rate = 1000\n")
    initial_count = site.count_logged_queries()
    url_count = context.run_preheat("run", job_path).output["replay"]["outcomes"]["fetched"]
    print_query_counts(site, "preheated", url_count, site.count_logged_queries() - initial_count, paths)

    site.flush_cache()
    # `most_common` breaks ties by insertion order, so the newer request wins.
    hit_counts = Counter(path for day_paths in reversed(past_days) for path in reversed(day_paths))
    top_paths = [path for path, _ in hit_counts.most_common(url_count)]
    print_query_counts(site, "crawled", len(top_paths), site.measure_queries(top_paths), paths)


def benchmark_cold_start(context: BenchmarkContext) -> None:
    shop = generate_shop(context, line_count=DAY_COUNT * DAILY_LINE_COUNT, day_count=DAY_COUNT, id_count=ID_COUNT)
    days = read_daily_lines(shop)
    product_ids = sorted({product_id for lines in days for product_id in list_product_ids(lines)})
    column_names = [
        "Cached pages",
        "Queries to warm it",
        f"First {EARLY_REQUEST_COUNT} requests",
        f"All {len(days[-1])} requests",
    ]
    title = f"Database queries after a flush, on sites of {len(product_ids)} pages"
    print_table_header(title, "Application", "Cache", *column_names)
    for application_class in APPLICATION_CLASSES:
        if context.is_case_selected(application_class.__name__):
            with start_site(application_class, len(product_ids)) as site:
                measure_site(context, site, days, product_ids)
