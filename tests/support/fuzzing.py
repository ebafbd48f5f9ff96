import os

from hypothesis import HealthCheck, settings

# FUZZ=5000 generates that many random examples instead of the few seeded ones.
FUZZ = int(os.environ.get("FUZZ", 0))


def build_fuzz_settings(example_count):
    return settings(max_examples=FUZZ or example_count, derandomize=not FUZZ, suppress_health_check=list(HealthCheck))
