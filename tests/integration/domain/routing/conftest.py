from support.embedding_fixtures import build_index, encoder, shop_entries

__all__ = ["build_index", "encoder", "shop_entries"]
