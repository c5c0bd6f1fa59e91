from site_settings import *  # noqa: F403
from site_settings import REDIS_URL

ROOT_URLCONF = "cacheops_site.urls"
INSTALLED_APPS = ["cacheops", "cacheops_site"]
CACHEOPS_REDIS = REDIS_URL
CACHEOPS = {"cacheops_site.*": {"ops": "all", "timeout": 3600}}
