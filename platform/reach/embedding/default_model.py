"""The default routing model: a public model plus a weight delta, which ops/routing/tune_model.py trains."""

from pathlib import Path

DEFAULT_MODEL = "reach-tools"
BASE_MODEL = "ibm-granite/granite-embedding-107m-multilingual"
BASE_REVISION = "d6cffd338414d6a1c1f5decfad5fec62eebc90d5"  # The delta fits only these weights.
DELTA_PATH = Path(__file__).with_name("default_model_delta.npz")
