"""TextRouter, running in the test process on the shared platform's catalog."""

import asyncio
import json
import os
import shutil
from contextlib import asynccontextmanager
from dataclasses import fields
from unittest.mock import patch

import pytest

from reach.embedding.encoder import DEFAULT_MODEL, OnnxEncoder, get_export_directory
from reach.operations.training import trainer
from reach.operations.training.evaluation import EvaluationScores
from reach.protocol.errors import Conflict, Unavailable
from reach.runtime.retry import retry_until_success
from reach.services.router.text_router import TextRouter
from reach.settings import Settings
from reach.storage.catalog.follower import CatalogFollower
from support.platform import create_unique_name
from support.waiting import wait_until

BERTH_QUERY = "where is MV-2041 moored"


@asynccontextmanager
async def start_text_router(platform):
    with patch.dict(os.environ, platform.env):
        settings = Settings.load()
    async with CatalogFollower(settings, settings.build_signer()) as follower:
        router = TextRouter(follower, None)

        async def route_text(text, agent):
            await retry_until_success("read the catalog", follower.catch_up, Unavailable)
            answer = asyncio.get_running_loop().create_future()

            async def run_job():
                answer.set_result(await router.route_text(text, None, agent, 5))

            router.enqueue_job(agent, run_job)
            return await answer, router.model_revision

        router.start()
        try:
            yield route_text
        finally:
            await router.stop()


async def test_a_new_router_embeds_nothing_and_follows_feedback(platform, routing_service, routing_client, monkeypatch):
    past = routing_client.begin().ask(BERTH_QUERY)
    embedded, encode = [], OnnxEncoder.encode
    monkeypatch.setattr(OnnxEncoder, "encode", lambda self, text: embedded.append(text) or encode(self, text))
    async with start_text_router(platform) as route_text:
        before, _ = await route_text(BERTH_QUERY, routing_client.agent_id)
        assert embedded == ["where is moored"]
        assert past.feedback(useful=False, tool=routing_service("crew")).ok
        after, _ = await route_text(BERTH_QUERY, routing_client.agent_id)
    assert [result.candidates[0].tool_id for result in (before, after)] == [
        routing_service("berth"),
        routing_service("crew"),
    ]
    assert after.revision > before.revision


async def test_without_its_model_a_router_only_asks_to_confirm(platform, routing_service, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REACH_CACHE_DIR", str(tmp_path / "file"))
    async with start_text_router(platform) as route_text:
        for text in (BERTH_QUERY, f"call {routing_service('berth')}"):
            result, model = await route_text(text, "ann")
            assert (model, result.outcome, result.candidates[0].tool_id) == (
                "keywords",
                "confirm",
                routing_service("berth"),
            )


async def test_a_burst_of_text_does_not_block_a_call_by_id(platform, routing_service, routing_client):
    async with platform.create_async_client(routing_client.key, "kafka") as agent:
        ctx, words = agent.begin(), " harbour" * 150
        assert (await ctx.invoke(routing_service("tides_west"))).ok
        texts = [asyncio.create_task(ctx.find(f"{number}{words}")) for number in range(100)]
        await asyncio.wait(texts, return_when=asyncio.FIRST_COMPLETED)
        assert (await ctx.invoke(routing_service("tides_west"))).ok
        waiting = sum(not text.done() for text in texts)
        await asyncio.gather(*texts)
    assert waiting > 0


@pytest.fixture
def renamed_model(routing_client):
    """The default model's export under another name and revision: it loads at once, and routes the same."""
    routing_client.begin().find(BERTH_QUERY)
    name, source = create_unique_name("twin"), get_export_directory(DEFAULT_MODEL)
    directory = get_export_directory(name)
    shutil.copytree(
        source, directory, copy_function=os.symlink, ignore=shutil.ignore_patterns("facts.json", "*-journal")
    )
    (directory / "facts.json").write_text(
        json.dumps(json.loads((source / "facts.json").read_text()) | {"revision": name})
    )
    yield name
    shutil.rmtree(directory)


def test_only_a_better_model_is_promoted_and_it_rolls_back(
    routing_client, routing_service, platform, run_admin_command, renamed_model, monkeypatch
):
    """Training is replaced by a fixed report here; test_trainer.py covers it."""
    training_inputs = []

    def run_train_command(better, *options):
        def fake_train_model(entries, feedback, base_model, *_, **__):
            training_inputs.append(({entry.tool_id for entry in entries}, {row.text for row in feedback}, base_model))
            scores = EvaluationScores(*[1] * len(fields(EvaluationScores)))
            return trainer.TrainingReport(better, "as given", renamed_model, "", "", 30, 10, scores, scores)

        monkeypatch.setattr(trainer, "train_model", fake_train_model)
        return run_admin_command("train", "--output", "unused", *options)

    def get_model_revision():
        return run_admin_command("explain", BERTH_QUERY, "--agent", routing_client.agent_id, "--json")["decision"][
            "model"
        ]

    default_revision = get_model_revision()
    assert routing_client.begin().ask(BERTH_QUERY).feedback().ok
    assert "Not promoted" in run_train_command(False)
    assert not run_train_command(True, "--dry-run", "--json")["promoted"]
    assert platform.call_api("GET", "/v1/model")["model"] is None
    tool_ids, feedback_texts, base_model = training_inputs[0]
    assert routing_service("berth") in tool_ids and "where is moored" in feedback_texts and base_model == DEFAULT_MODEL
    try:
        assert "Promoted" in run_train_command(True)
        wait_until(lambda: get_model_revision() == renamed_model)
        with pytest.raises(Conflict, match="has changed"):
            platform.call_api("POST", "/v1/model", {"model": "stale", "replaces": None})
    finally:
        assert "the default model" in run_admin_command("train", "--rollback")
    wait_until(lambda: get_model_revision() == default_revision)
    with pytest.raises(Conflict, match="none to roll back"):
        run_admin_command("train", "--rollback")
