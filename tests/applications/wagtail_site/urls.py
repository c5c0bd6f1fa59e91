from django.urls import re_path
from django.views.decorators.cache import cache_page
from wagtail import views
from wagtail.urls import serve_pattern

urlpatterns = [re_path(serve_pattern, cache_page(3600)(views.serve), name="wagtail_serve")]
