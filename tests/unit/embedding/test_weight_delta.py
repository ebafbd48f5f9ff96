import numpy as np

from reach.embedding import encoder
from reach.embedding.default_model import DEFAULT_MODEL, DELTA_PATH
from reach.embedding.weight_delta import MAX_LEVEL, read_delta, write_delta


def test_each_row_of_a_delta_is_stored_to_within_half_a_level(tmp_path):
    matrix = np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32) * np.float32([[1], [1e-4], [0]])
    write_delta(tmp_path / "delta.npz", {"matrix": matrix, "bias": matrix[0]})
    stored = read_delta(tmp_path / "delta.npz")
    tolerance = np.abs(matrix).max(axis=1, keepdims=True) / MAX_LEVEL / 2
    assert (np.abs(stored["matrix"] - matrix) <= tolerance).all()
    assert np.array_equal(stored["bias"], stored["matrix"][0])


def test_another_delta_gets_another_export_and_vector_cache(tmp_path, monkeypatch):
    shipped_directory = encoder.get_export_directory(DEFAULT_MODEL)
    write_delta(tmp_path / "delta.npz", {"bias": np.ones(3, np.float32)})
    monkeypatch.setattr(encoder, "DELTA_PATH", tmp_path / "delta.npz")
    assert encoder.get_export_directory(DEFAULT_MODEL) != shipped_directory


def test_the_shipped_delta_is_under_ten_megabytes():
    assert DELTA_PATH.stat().st_size < 10_000_000
