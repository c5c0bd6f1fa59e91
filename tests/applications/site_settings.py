"""The settings that both Django sites share, and the middleware that logs their database queries."""

import os
from pathlib import Path

from django.db import connection

SITE_DIRECTORY = Path(os.environ["SITE_DIRECTORY"])
REDIS_URL = os.environ["REDIS_URL"]

SECRET_KEY = "test"
ALLOWED_HOSTS = ["127.0.0.1"]
USE_I18N = False
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": SITE_DIRECTORY / "site.db"}}
MIDDLEWARE = ["site_settings.log_queries"]


def log_query(execute, sql, parameters, is_many, context):
    with open(SITE_DIRECTORY / "queries.log", "a") as log:
        log.write(" ".join(sql.split()) + "\n")
    return execute(sql, parameters, is_many, context)


def log_queries(get_response):
    def handle_request(request):
        with connection.execute_wrapper(log_query):
            return get_response(request)

    return handle_request
