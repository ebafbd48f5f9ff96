"""Alembic migrations. Add a column or table before a deploy, and remove one only after it."""
