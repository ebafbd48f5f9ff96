from support.embedding_fixtures import encoder, shop_entries, training_python

__all__ = ["encoder", "shop_entries", "training_python"]
