"""A small in-memory ERP that does not depend on Reach: the backend of the shop example."""

from reach_shop.erp.api import create_app

__all__ = ["create_app"]
