import copy
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from reach.domain.routing.index import ToolIndex
from reach.domain.routing.tool_texts import build_evidence_texts
from reach.embedding.encoder import load_encoder
from reach.embedding.vector_cache import VectorCache
from reach.protocol.errors import ReachError


@pytest.fixture
def spy_encoder(encoder):
    """The real encoder, with a list of the texts that reach the model."""
    spy_encoder = copy.copy(encoder)
    spy_encoder.encoded_texts = []
    spy_encoder.encode = lambda text: spy_encoder.encoded_texts.append(text) or encoder.encode(text)
    return spy_encoder


def test_a_new_tool_embeds_only_itself_and_a_restart_nothing(spy_encoder, shop_entries, tmp_path):
    spy_encoder._vector_cache = VectorCache(tmp_path / "vectors.sqlite")
    index = ToolIndex(spy_encoder)
    index.sync(shop_entries[:-1])
    spy_encoder.encoded_texts.clear()
    index.sync(shop_entries)
    assert len(spy_encoder.encoded_texts) == len(
        {*build_evidence_texts(shop_entries[-1]).values(), *shop_entries[-1].examples}
    )

    spy_encoder.encoded_texts.clear()
    spy_encoder._vector_cache = VectorCache(tmp_path / "vectors.sqlite")
    ToolIndex(spy_encoder).sync([*shop_entries, replace(shop_entries[0], key="stock.query@2")])
    assert spy_encoder.encoded_texts == []


def test_a_damaged_vector_cache_changes_no_vector(encoder, spy_encoder, tmp_path):
    (tmp_path / "vectors.sqlite").write_text("not a database " * 100)
    spy_encoder._vector_cache = VectorCache(tmp_path / "vectors.sqlite")
    texts = ["in stock", "退款", "in stock"]
    assert np.array_equal(spy_encoder.encode_cached(texts), encoder.encode_cached(texts))


def test_a_cached_model_routes_without_torch_or_the_hub(encoder):
    program = """
import sys
import reach.domain.routing.parameter_extraction, reach.domain.routing.types
assert not {"numpy", "faiss"} & set(sys.modules)
from reach.embedding.encoder import load_encoder
from reach.domain.routing.index import ToolIndex
sys.addaudithook(lambda event, _: sys.exit(event) if event in ("socket.connect", "subprocess.Popen") else None)
encoder = load_encoder()
ToolIndex(encoder).route_text("hello")
assert not {"torch", "huggingface_hub"} & set(sys.modules)
print(encoder.revision)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.stdout.strip(), process.stderr) == (encoder.revision, "")


@pytest.mark.slow
def test_a_model_that_cannot_load_names_the_cause_and_leaves_no_export(training_python, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "config.json").write_text("{")
    with pytest.raises(ReachError, match=r"Cannot load the routing model .*broken.*(JSON|json)"):
        load_encoder(str(tmp_path / "broken"))
    assert not any(path.is_dir() for path in (tmp_path / "cache" / "models").iterdir())


def test_a_missing_training_interpreter_is_named(training_python, tmp_path, monkeypatch):
    monkeypatch.setenv("REACH_TRAINING_PYTHON", str(tmp_path / "python"))
    with pytest.raises(ReachError, match=r"No such file.*REACH_TRAINING_PYTHON"):
        load_encoder()


def test_neither_environment_has_gpu_libraries(training_python):
    for python in (sys.executable, training_python):
        program = "import importlib.metadata as m; print(*(package.name.lower() for package in m.distributions()))"
        names = subprocess.check_output([python, "-c", program], text=True).split()
        assert "onnxruntime" in names
        assert [name for name in names if name.startswith(("nvidia", "cuda", "triton"))] == []
