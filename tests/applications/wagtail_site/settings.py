from site_settings import *  # noqa: F403
from site_settings import REDIS_URL

ROOT_URLCONF = "wagtail_site.urls"
INSTALLED_APPS = ["wagtail", "wagtail.search", "taggit", "django.contrib.auth", "django.contrib.contenttypes"]
CACHES = {"default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": REDIS_URL}}
WAGTAIL_SITE_NAME = "test"
STATIC_URL = "/static/"

PAGE_TEMPLATE = """{% load wagtailcore_tags %}<h1>{{ page.title }}</h1>
{% for ancestor in page.get_ancestors %}<a href="{% pageurl ancestor %}">{{ ancestor.title }}</a>{% endfor %}"""
TEMPLATE_LOADER = ("django.template.loaders.locmem.Loader", {"wagtailcore/page.html": PAGE_TEMPLATE})
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "OPTIONS": {"loaders": [TEMPLATE_LOADER]}}]
