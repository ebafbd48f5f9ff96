from support.database_fixtures import settings

__all__ = ["settings"]
