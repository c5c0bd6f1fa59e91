"""Compares the default replay job with a crawler, by the database queries that real applications make after a flush.

`make test-applications` runs it, with PREHEAT_BINARY set and benches/ on the module path.
"""

import json
import os
import subprocess
import unittest
from collections import Counter
from dataclasses import dataclass

from applications import Cacheops, MediaWiki, Wagtail, start_site

PAGE_COUNT = 60
DAILY_REQUEST_COUNT = 200
MEASURED_REQUEST_COUNT = 100


@dataclass(frozen=True)
class QueryCounts:
    """The queries of the same requests, for each state of the cache."""

    cold: int
    after_crawler: int
    after_replay: int
    never_flushed: int


def run_preheat(*arguments):
    result = subprocess.run([os.environ["PREHEAT_BINARY"], *arguments, "--json"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def measure_query_counts(site):
    past_paths = site.generate_paths(DAILY_REQUEST_COUNT, seed=1)
    paths = site.generate_paths(MEASURED_REQUEST_COUNT, seed=2)
    site.flush_cache()
    site.measure_queries(past_paths)
    site.access_log_path.with_name("past.log").write_bytes(site.access_log_path.read_bytes())
    never_flushed = site.measure_queries(paths)

    site.flush_cache()
    cold = site.measure_queries(paths)

    site.flush_cache()
    url_count = run_preheat("run", site.write_default_job("past.log"))["replay"]["outcomes"]["fetched"]
    after_replay = site.measure_queries(paths)

    site.flush_cache()
    site.measure_queries(path for path, _ in Counter(past_paths).most_common(url_count))
    counts = QueryCounts(cold, site.measure_queries(paths), after_replay, never_flushed)
    print(f"\n{type(site.application).__name__}, {url_count} URLs: {counts}")
    return counts


class ReplayTest(unittest.TestCase):
    def check_application(self, application_class):
        with start_site(application_class, PAGE_COUNT) as site:
            counts = measure_query_counts(site)
            self.assertLess(counts.after_replay, counts.cold)
            self.assertLessEqual(counts.after_replay, counts.after_crawler)
            self.check_command_and_invalidation(site)

    def check_command_and_invalidation(self, site):
        """Warms the hottest page with the README's command, and then changes it."""
        path = site.application.path_template.format(0)
        site.flush_cache()
        miss_query_count = site.measure_queries([path])
        site.flush_cache()
        run_preheat("replay", site.access_log_path, "--url", site.url, "--match", "/{page:path}", "--top", "3")
        self.assertLess(site.measure_queries([path]), miss_query_count)

        site.application.save_text(0, "Updated text")
        self.assertIn("Updated text", site.fetch_page(path))

    def test_wagtail_cache_page(self):
        self.check_application(Wagtail)

    def test_django_cacheops(self):
        self.check_application(Cacheops)

    def test_mediawiki(self):
        self.check_application(MediaWiki)


if __name__ == "__main__":
    unittest.main()
