from django.core.management import call_command

from cacheops_site.models import Product


def create_pages(page_count):
    call_command("migrate", run_syncdb=True, verbosity=0)
    for number in range(page_count):
        Product.objects.create(pk=number, name=f"Product {number}").reviews.create(text="Good")


def save_text(number, text):
    product = Product.objects.get(pk=number)
    product.name = text
    product.save()
