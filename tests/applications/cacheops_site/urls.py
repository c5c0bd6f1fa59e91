from django.http import JsonResponse
from django.urls import path

from cacheops_site.models import Product


def get_product(request, product_id):
    product = Product.objects.get(pk=product_id)
    return JsonResponse({"name": product.name, "reviews": [review.text for review in product.reviews.all()]})


urlpatterns = [path("product/<int:product_id>/", get_product)]
