from django.core.cache import cache
from django.core.management import call_command
from django.db.models.signals import post_save
from django.dispatch import receiver
from wagtail.models import Page, Site


@receiver(post_save, sender=Page)
def clear_page_cache(**_):
    """`cache_page` has no invalidation of its own, so a site clears the cache when a page is saved."""
    cache.clear()


def create_pages(page_count):
    call_command("migrate", verbosity=0)
    blog = Site.objects.get().root_page.add_child(instance=Page(title="Blog", slug="blog"))
    for number in range(page_count):
        blog.add_child(instance=Page(title=f"Post {number}", slug=f"post-{number}"))


def save_text(number, text):
    page = Page.objects.get(slug=f"post-{number}")
    page.title = text
    page.save()
