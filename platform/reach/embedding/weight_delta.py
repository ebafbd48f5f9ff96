"""The file that holds the difference between a fine-tuned model's weights and its base model's.

Each row of each tensor is rounded to a few levels. The difference is small beside the weights, so its error is too.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

MAX_LEVEL = 7
SCALE_SUFFIX = ":scale"


def write_delta(path: Path, delta: Mapping[str, NDArray[np.float32]]) -> None:
    arrays: dict[str, NDArray[np.generic]] = {}
    for name, tensor in delta.items():
        scale = np.maximum(np.abs(tensor).max(axis=-1, keepdims=True), 1e-12) / np.float32(MAX_LEVEL)
        arrays[name], arrays[name + SCALE_SUFFIX] = np.round(tensor / scale).astype(np.int8), scale
    with path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def read_delta(path: Path) -> dict[str, NDArray[np.float32]]:
    with np.load(path) as arrays:
        return {name: arrays[name] * arrays[name + SCALE_SUFFIX] for name in arrays if not name.endswith(SCALE_SUFFIX)}
