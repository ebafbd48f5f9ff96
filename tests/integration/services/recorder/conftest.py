from support.database_fixtures import database, settings

__all__ = ["database", "settings"]
