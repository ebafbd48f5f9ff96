"""The Kafka adapter."""

import asyncio

import pytest

from reach.protocol.errors import InvalidInput
from reach_connector import NotSent
from support.backends import servers
from support.connector_manifests import BEARER, build_manifest_service, call_once


async def test_kafka_correlates_by_a_field_across_replicas_and_names_a_missing_topic(services, tmp_path):
    async with servers.serve_kafka(services.env["REACH_KAFKA"]) as backend:
        tool = {**backend.keys, "parameters": ["sku"], "correlation_field": "ticket"}
        replicas = [call_once(build_manifest_service(tmp_path, backend.address, tool), {"sku": sku}) for sku in "AB"]
        assert [outcome.payload["sku"] for outcome in await asyncio.gather(*replicas)] == ["A", "B"]
        with pytest.raises(NotSent, match="topic absent does not exist"):
            await call_once(
                build_manifest_service(tmp_path, backend.address, {**tool, "request_topic": "absent"}), {"sku": "A"}
            )
        with pytest.raises(InvalidInput, match="token would stay in the topic"):
            await build_manifest_service(tmp_path, backend.address, tool, auth=BEARER).open()
