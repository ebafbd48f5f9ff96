"""The manifest: a connector without code. docs/manifest.md is its reference."""

from reach.manifest.document import Manifest, parse_manifest

__all__ = ["Manifest", "parse_manifest"]
