"""Adds schedules and triggers to a platform that other tests share."""

import json
from contextlib import contextmanager


def apply_sections(platform, sections, **options):
    return platform.call_api("POST", "/v1/configuration", {"files": {"f.json": json.dumps(sections)}, **options})


@contextmanager
def preserve_automations(platform):
    """On exit, remove the schedules and triggers that the block has added."""
    exported = platform.call_api("GET", "/v1/configuration")
    try:
        yield
    finally:
        sections = {key: exported[key] for key in ("schedules", "triggers")}
        apply_sections(platform, sections, prune=True, allow_mass_removal=True)
