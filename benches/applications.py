"""Unmodified applications behind nginx, each with a private Redis. tests/applications has their settings."""

import http.client
import os
import random
import re
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.sax.saxutils import escape

from harness import BENCHES_DIRECTORY
from servers import RedisServer, find_free_port, start_process, start_redis, wait_until

SETTINGS_DIRECTORY = BENCHES_DIRECTORY.parent / "tests/applications"
MEDIAWIKI_DIRECTORY = Path("/usr/share/mediawiki")
WORKER_COUNT = 4
ZIPF_EXPONENT = 0.9
# Excludes transaction control and connection setup.
QUERY_PATTERN = re.compile(r"\b(SELECT|INSERT|UPDATE|DELETE|REPLACE)\b")


@dataclass(frozen=True)
class CacheHoldoff:
    """A period after a flush in which the application bypasses part of its cache. A request starts it."""

    start_path: str
    seconds: int


class Application(ABC):
    """Appends one line to queries.log in `directory` for each database query."""

    path_template: str
    route: str
    cache_holdoff: CacheHoldoff | None = None

    def __init__(self, directory: Path, redis: RedisServer) -> None:
        self.directory = directory
        self.environment = os.environ | {"SITE_DIRECTORY": str(directory), "REDIS_URL": redis.url}

    def run_command(self, *command: str | Path, stdin: str = "") -> None:
        result = subprocess.run(command, input=stdin, env=self.environment, capture_output=True, text=True)
        if result.returncode != 0:
            raise RuntimeError(f"{command} exited with code {result.returncode}: {result.stdout}{result.stderr}")

    @abstractmethod
    def create_pages(self, page_count: int) -> None: ...

    @abstractmethod
    def save_text(self, page_number: int, text: str) -> None:
        """Changes a page through the application's own code, which invalidates its cache."""

    @abstractmethod
    def get_server_command(self, port: int) -> list[str | Path]: ...

    @abstractmethod
    def get_nginx_location(self, port: int) -> str: ...


class DjangoApplication(Application):
    package: str

    def __init__(self, directory: Path, redis: RedisServer) -> None:
        super().__init__(directory, redis)
        self.python = Path(os.environ["PREHEAT_TOOLS"]) / "applications/bin/python"
        self.environment["PYTHONPATH"] = str(SETTINGS_DIRECTORY)
        self.environment["PYTHONDONTWRITEBYTECODE"] = "1"
        self.environment["DJANGO_SETTINGS_MODULE"] = f"{self.package}.settings"

    def call_content_function(self, call: str) -> None:
        script = f"import django; django.setup(); from {self.package} import content; content.{call}"
        self.run_command(self.python, "-c", script)

    def create_pages(self, page_count: int) -> None:
        self.call_content_function(f"create_pages({page_count})")

    def save_text(self, page_number: int, text: str) -> None:
        self.call_content_function(f"save_text({page_number}, {text!r})")

    def get_server_command(self, port: int) -> list[str | Path]:
        options = ["--preload", "--no-control-socket", f"--workers={WORKER_COUNT}", f"--bind=127.0.0.1:{port}"]
        return [self.python, "-m", "gunicorn", *options, "django.core.wsgi:get_wsgi_application()"]

    def get_nginx_location(self, port: int) -> str:
        return f"proxy_pass http://127.0.0.1:{port}; proxy_set_header Host $http_host;"


class Wagtail(DjangoApplication):
    package = "wagtail_site"
    path_template = "/blog/post-{}/"
    route = "/blog/{slug}/"


class Cacheops(DjangoApplication):
    package = "cacheops_site"
    path_template = "/product/{}/"
    route = "/product/{id:int}/"


class MediaWiki(Application):
    path_template = "/wiki/Article_{}"
    route = "/wiki/{title}"
    # WANObjectCache ignores entries for 11 s after it finds a check key missing.
    cache_holdoff = CacheHoldoff(start_path="/index.php?title=Main_Page&uselang=en", seconds=12)

    def __init__(self, directory: Path, redis: RedisServer) -> None:
        super().__init__(directory, redis)
        self.environment["PHP_FCGI_CHILDREN"] = str(WORKER_COUNT)

    def run_script(self, name: str, *arguments: str, stdin: str = "") -> None:
        self.run_command("php", MEDIAWIKI_DIRECTORY / f"maintenance/{name}.php", *arguments, stdin=stdin)

    def create_pages(self, page_count: int) -> None:
        options = ["--dbtype=sqlite", f"--dbpath={self.directory}", f"--confpath={self.directory}", "--scriptpath="]
        self.run_script("install", *options, "--skins=MonoBook", "--pass=test-password", "Test", "Admin")
        self.environment["MW_CONFIG_FILE"] = str(SETTINGS_DIRECTORY / "LocalSettings.php")
        texts = {"Template:Footer": "[[Main Page]]"}
        for number in range(page_count):
            texts[f"Article {number}"] = f"See [[Article {(number + 1) % page_count}]]. {{{{Footer}}}}"
        revision = "<revision><timestamp>2020-01-01T00:00:00Z</timestamp><text>{}</text></revision>"
        pages = [f"<page><title>{title}</title>{revision.format(escape(text))}</page>" for title, text in texts.items()]
        self.run_script("importDump", "--no-updates", stdin=f"<mediawiki>{''.join(pages)}</mediawiki>")

    def save_text(self, page_number: int, text: str) -> None:
        self.run_script("edit", f"Article {page_number}", stdin=text)

    def get_server_command(self, port: int) -> list[str | Path]:
        return ["php-cgi", "-b", f"127.0.0.1:{port}"]

    def get_nginx_location(self, port: int) -> str:
        script = f"fastcgi_param SCRIPT_FILENAME {MEDIAWIKI_DIRECTORY}/index.php;"
        return f"include /etc/nginx/fastcgi_params; {script} fastcgi_pass 127.0.0.1:{port};"


@dataclass(frozen=True)
class Site:
    application: Application
    redis: RedisServer
    port: int
    page_count: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def access_log_path(self) -> Path:
        return self.application.directory / "access.log"

    def generate_paths(self, request_count: int, seed: int) -> list[str]:
        weights = [rank**-ZIPF_EXPONENT for rank in range(1, self.page_count + 1)]
        numbers = random.Random(seed).choices(range(self.page_count), weights, k=request_count)
        return self.format_paths(numbers)

    def format_paths(self, page_numbers: Iterable[int]) -> list[str]:
        return [self.application.path_template.format(number) for number in page_numbers]

    def fetch_page(self, path: str) -> str:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"GET {path} returned status {response.status}")
            return response.read().decode()

    def count_logged_queries(self) -> int:
        with open(self.application.directory / "queries.log", "a+") as log:
            log.seek(0)
            return sum(1 for line in log if QUERY_PATTERN.search(line))

    def flush_cache(self) -> None:
        """Also waits for the holdoff, within which a query count would depend on the speed of the machine."""
        self.redis.client.flushall()
        if holdoff := self.application.cache_holdoff:
            self.fetch_page(holdoff.start_path)
            time.sleep(holdoff.seconds)

    def measure_queries(self, paths: Iterable[str]) -> int:
        """Requests `paths` in order, and returns the number of database queries that they caused."""
        initial_count = self.count_logged_queries()
        for path in paths:
            self.fetch_page(path)
        return self.count_logged_queries() - initial_count

    def write_default_job(self, log_name: str) -> Path:
        """Writes a job with only the required settings."""
        path = self.application.directory / "job.toml"
        cache = f"name = 'pages'\nmatch = '{self.application.route}'\nreplay.url = '{self.url}'\n"
        path.write_text(f"store = 'store'\nlogs.paths = ['{log_name}']\n[[cache]]\n{cache}")
        return path


def is_port_open(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def start_nginx(directory: Path, location: str) -> Iterator[int]:
    """Yields the port of a server that writes access.log in `directory`."""
    port = find_free_port()
    config = (SETTINGS_DIRECTORY / "nginx.conf").read_text().replace("PORT", str(port))
    (directory / "nginx.conf").write_text(config.replace("LOCATION", location))
    with start_process("nginx", "-p", directory, "-c", "nginx.conf", "-e", "error.log"):
        wait_until(lambda: is_port_open(port))
        yield port


@contextmanager
def start_site(application_class: type[Application], page_count: int) -> Iterator[Site]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        redis = stack.enter_context(start_redis())
        application = application_class(directory, redis)
        application.create_pages(page_count)

        server_port = find_free_port()
        server_command = application.get_server_command(server_port)
        # php-cgi signals its whole process group when it stops.
        stack.enter_context(start_process(*server_command, env=application.environment, start_new_session=True))
        wait_until(lambda: is_port_open(server_port))

        port = stack.enter_context(start_nginx(directory, application.get_nginx_location(server_port)))
        yield Site(application, redis, port, page_count)
