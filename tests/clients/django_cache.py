"""Caches a product's values from Django's ORM, or compares the cached ones with them.

usage: django_cache.py BACKEND read|write
"""

import os
import sys

import django
from django.conf import settings
from django.core.cache import cache
from django.db import models

_, backend, operation = sys.argv
settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}},
    CACHES={"default": {"BACKEND": backend, "LOCATION": os.environ["REDIS_URL"]}},
)
django.setup()


class Product(models.Model):
    name = models.TextField()
    price = models.DecimalField(max_digits=8, decimal_places=2)
    released = models.DateField()
    updated = models.DateTimeField()
    token = models.UUIDField()
    active = models.BooleanField()

    class Meta:
        app_label = "shop"
        db_table = "product"


expected = Product.objects.values().get(id=1)
if operation == "write":
    cache.set_many({"product:1": expected, "product-number:1": 1}, timeout=86_400)
else:
    actual = cache.get("product:1")
    print(repr(actual) == repr(expected) or actual, actual["price"] * 2, cache.get("product-number:1") + 1)
