"""A Django REST Framework service, described by drf-spectacular: python django_app.py PORT DIRECTORY."""

import sys
from wsgiref.simple_server import make_server

import django
from django.conf import settings

PORT, DIRECTORY = int(sys.argv[1]), sys.argv[2]
settings.configure(
    SECRET_KEY="test",
    ALLOWED_HOSTS=["127.0.0.1"],
    ROOT_URLCONF=__name__,
    MEDIA_ROOT=DIRECTORY,
    INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth", "rest_framework", "drf_spectacular"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{DIRECTORY}/db.sqlite3"}},
    REST_FRAMEWORK={
        "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
        "DEFAULT_PAGINATION_CLASS": "rest_framework.pagination.PageNumberPagination",
        "DEFAULT_AUTHENTICATION_CLASSES": [],
        "PAGE_SIZE": 2,
    },
)
django.setup()


def build_urlpatterns():
    # These modules need the settings above.
    from django.db import connection, models
    from django.http import FileResponse
    from django.urls import path
    from drf_spectacular.views import SpectacularAPIView
    from rest_framework import decorators, routers, serializers, viewsets

    class Product(models.Model):
        name = models.CharField(max_length=50, unique=True)
        quantity = models.IntegerField(default=0)
        manual = models.FileField(null=True, blank=True)
        attributes = models.JSONField(null=True, blank=True)

        class Meta:
            app_label = "shop"
            ordering = ["id"]

    class ProductSerializer(serializers.ModelSerializer):
        class Meta:
            model = Product
            fields = "__all__"

    class ProductViewSet(viewsets.ModelViewSet):
        """The products on sale."""

        queryset = Product.objects.all()
        serializer_class = ProductSerializer

        @decorators.action(detail=True)
        def download(self, request, pk):
            return FileResponse(self.get_object().manual.open(), as_attachment=True)

    with connection.schema_editor() as editor:
        editor.create_model(Product)
    router = routers.SimpleRouter()
    router.register("products", ProductViewSet)
    return [path("schema/", SpectacularAPIView.as_view()), *router.urls]


if __name__ == "__main__":
    from django.core.wsgi import get_wsgi_application

    urlpatterns = build_urlpatterns()
    make_server("127.0.0.1", PORT, get_wsgi_application()).serve_forever()
