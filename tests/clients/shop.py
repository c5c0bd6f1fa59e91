"""A Django shop with cache-aside code. It logs each database query in queries.log.

usage: shop.py runserver 127.0.0.1:PORT --noreload
"""

import os
import sys

from django.conf import settings
from django.core.cache import cache
from django.core.management import execute_from_command_line
from django.db import connection
from django.http import JsonResponse
from django.urls import path

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    SECRET_KEY="for tests",
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}},
    CACHES={"default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": os.environ["REDIS_URL"]}},
)


def get_product(request, product_id):
    def fetch_product():
        with open("queries.log", "a") as log, connection.cursor() as cursor:
            print(product_id, file=log)
            cursor.execute("SELECT id, name, price FROM product WHERE id = %s", [product_id])
            return dict(zip(["id", "name", "price"], cursor.fetchone(), strict=True))

    return JsonResponse(cache.get_or_set(f"product:{product_id}", fetch_product, timeout=86_400))


urlpatterns = [path("product/<int:product_id>", get_product)]

if __name__ == "__main__":
    execute_from_command_line(sys.argv)
