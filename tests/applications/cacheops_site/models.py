from django.db import models


class Product(models.Model):
    name = models.TextField()


class Review(models.Model):
    product = models.ForeignKey(Product, models.CASCADE, related_name="reviews")
    text = models.TextField()
