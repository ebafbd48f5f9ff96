"""The catalog as files: their format, and the changes that make the catalog match them."""
