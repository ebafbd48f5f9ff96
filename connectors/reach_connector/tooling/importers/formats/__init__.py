"""One importer for each description format. Each produces a ManifestDraft."""
