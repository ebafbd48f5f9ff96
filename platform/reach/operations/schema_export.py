"""Generates JSON Schemas, an AsyncAPI document and signed test vectors from the models, for other languages.

`python -m reach.operations.schema_export DIRECTORY` writes them.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin

import click
import msgspec
from faststream.kafka import KafkaBroker
from faststream.specification import AsyncAPI
from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import GenerateJsonSchema

from reach.domain.configuration.sections import SECTIONS
from reach.manifest.document import ManifestHeader
from reach.manifest.tool_types import SHARED_KEYS, TOOL_TYPES
from reach.protocol import events, keys, worker
from reach.protocol.call import Call, Command, DeadLetter, Invocation, Target
from reach.protocol.intent import Intent, StrictModel, compute_digest, compute_reach_id
from reach.protocol.messages import (
    CREATE_SHARD,
    FROM_LEDGER,
    KEY_ID,
    RESULT_SHARD,
    SENT_BY,
    SIGNATURE,
    VERSION,
    Message,
    MessageSigner,
    build_event_message,
)
from reach.protocol.result import Outcome, Result
from reach.protocol.structs import Struct, encode
from reach.protocol.tool import ServiceSpec
from reach.protocol.topics import Topics

FAKE_SECRET = "not-a-real-secret-only-for-test-vectors"


@cache
def build_pydantic_model(struct: type[Struct]) -> type[BaseModel]:
    """Return a model with the fields of `struct`, since FastStream and the schema generator describe only models."""
    fields: dict[str, Any] = {}
    for field in msgspec.structs.fields(struct):
        default = field.default_factory() if callable(field.default_factory) else field.default
        fields[field.encode_name] = (_convert_annotation(field.type), ... if field.required else default)
    return create_model(struct.__name__, __doc__=struct.__doc__, **fields)


def _convert_annotation(annotation: Any) -> Any:
    """Return `annotation` with each struct and msgspec description replaced by pydantic's equivalent."""
    if isinstance(annotation, msgspec.Meta):
        return Field(description=annotation.description)
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        return build_pydantic_model(annotation)
    origin = get_origin(annotation)
    return origin[tuple(map(_convert_annotation, get_args(annotation)))] if origin else annotation


MODELS: dict[str, type[BaseModel]] = {
    "intent": Intent,
    "result": Result,
    "invocation": build_pydantic_model(Invocation),
    "command": build_pydantic_model(Command),
    "dead-letter": DeadLetter,
    "service": ServiceSpec,
    "events/request": events.EventRequest,
    "events/reply": events.EventReply,
    "events/lease": events.EventLease,
    "worker/heartbeat": worker.Heartbeat,
    "worker/share": worker.CapacityShare,
    "worker/sync": worker.SyncRequest,
    "worker/sync-reply": worker.SyncReply,
    "worker/work": worker.WorkOffer,
}


class ManifestSchemaGenerator(GenerateJsonSchema):
    """Widens the schema of each value that is normalized before validation: a scalar or a single item is accepted."""

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        normalized = super().function_before_schema(schema)
        if "properties" in normalized:
            return {**normalized, "type": ["object", "string"]}
        return {
            "anyOf": [normalized, *filter(None, [normalized.get("items")]), {"type": ["string", "number", "boolean"]}]
        }

    def tagged_union_schema(self, schema: Any) -> dict[str, Any]:
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}  # The widened alternatives overlap.


def build_json_schema(
    model: type[BaseModel], generator: type[GenerateJsonSchema] = GenerateJsonSchema
) -> dict[str, Any]:
    return {"$schema": generator.schema_dialect, **model.model_json_schema(schema_generator=generator)}


def build_manifest_schema() -> dict[str, Any]:
    """Return a schema for editors, with the keys of all tool types merged. The loader's checks are stricter."""
    fields: dict[str, Any] = {"type": (str, Field(json_schema_extra={"enum": list(TOOL_TYPES)}))}
    for model in TOOL_TYPES.values():
        fields |= {name: (field.annotation, field) for name, field in model.model_fields.items()}
    tool = create_model("Tool", **fields)
    manifest = create_model("Manifest", __base__=ManifestHeader, tools=(list[tool], ...))
    schema = build_json_schema(manifest, ManifestSchemaGenerator)
    entry = schema["$defs"]["Tool"]
    entry.update(required=["tool_id"], additionalProperties=False)
    schema["properties"] |= {key: entry["properties"][key] for key in sorted(SHARED_KEYS)}
    schema["description"] = "A manifest's keys, in their usual spelling. `reach connector lint` is authoritative."
    return schema


def build_configuration_schema() -> dict[str, Any]:
    fields: dict[str, Any] = {key: (list[section.schema_type], []) for key, section in SECTIONS.items()}  # type: ignore[name-defined]
    schema = build_json_schema(create_model("Configuration", __base__=StrictModel, **fields))
    schema["properties"]["$schema"] = {"type": "string"}
    schema["description"] = "A file for `reach apply`, in its usual spelling. `reach apply --dry-run` is authoritative."
    return schema


def build_asyncapi_document() -> dict[str, Any]:
    topics, broker = Topics(), KafkaBroker("localhost:9092", logger=None)

    def add_subscriber(topic: str, model: type[BaseModel], description: str) -> None:
        def handle_message(body: Any) -> None: ...

        handle_message.__annotations__["body"] = model
        broker.subscriber(topic, title=topic, description=description)(handle_message)

    add_subscriber(topics.intents, Intent, "What agents ask, signed with the agent's key. Routers read it.")
    add_subscriber(
        topics.get_invocations_topic("SERVICE"),
        build_pydantic_model(Invocation),
        "Calls for one service, signed with each of its keys.",
    )
    add_subscriber(
        topics.get_results_topic("AGENT"),
        Result,
        "One agent's results, keyed by id, each signed with its call's key. Its shards have the same format.",
    )
    add_subscriber(topics.steps, Result, "The results of plan steps. The coordinator reads it.")
    add_subscriber(
        topics.commands,
        build_pydantic_model(Command),
        "From routers to the coordinator, signed with the platform's key.",
    )
    add_subscriber(topics.dead_letters, DeadLetter, "Records that could not be attributed, read or delivered.")
    event = [header for header, _ in build_event_message(b"", "", "", b"", "", None).headers]
    traced_event = [*event, "traceparent"]
    headers_by_topic: dict[str, tuple[list[str], list[str]]] = {  # The required headers, and the optional ones.
        topics.intents: ([SIGNATURE], ["traceparent", "tracestate", SENT_BY, RESULT_SHARD, CREATE_SHARD]),
        topics.get_invocations_topic("SERVICE"): ([*traced_event, VERSION], ["tracestate", FROM_LEDGER]),
        topics.get_results_topic("AGENT"): ([*traced_event, KEY_ID], ["tracestate"]),
        topics.steps: ([*traced_event, KEY_ID], ["tracestate", FROM_LEDGER]),
        topics.commands: (traced_event, ["tracestate"]),
        topics.dead_letters: (event, []),
    }
    description = "The header reach-signature is the hex HMAC-SHA256 of the topic's name, a newline and the value."
    document = AsyncAPI(broker, title="Reach", version="1", description=description, schema_version="3.0.0")
    specification = document.to_specification().to_jsonable()
    for name, message in specification["components"]["messages"].items():
        del message["correlationId"]  # FastStream's default, which names a header that no record has.
        required, optional = headers_by_topic[name.partition(":")[0]]
        properties = {header: {"type": "string"} for header in (*required, *optional)}
        message["headers"] = {"type": "object", "properties": properties, "required": list(required)}
    # FastStream keeps its subscribers in a set, so their order differs from run to run.
    return dict(json.loads(json.dumps(specification, sort_keys=True)))


def _describe_message(message: Message) -> dict[str, Any]:
    headers = {name: value.decode() for name, value in message.headers}
    return {"topic": message.topic, "key": message.key.decode(), "value": message.value.decode(), "headers": headers}


def _build_test_vector(environment: str, intent_fields: dict[str, Any], payload: dict[str, Any]) -> dict[str, Any]:
    """Return the records and keys of one read, from intent to result. Each `value` is a record's bytes, as UTF-8."""
    keyring, topics = keys.Keyring(FAKE_SECRET), Topics(environment)
    signer, agent, service = MessageSigner(keyring, topics), "order_agent", "stock_service"
    agent_key_id, connector_key_id = (
        keys.compute_fingerprint(FAKE_SECRET) + suffix for suffix in ("00000001", "00000002")
    )
    agent_key, connector_key = (
        keyring.get_key("agent", agent, agent_key_id),
        keyring.get_key("connector", service, connector_key_id),
    )
    fields = {"agent": agent, "time": "2027-01-02T10:00:00Z", "tool": "inventory.stock.query", **intent_fields}
    value, digest, reach_id = (
        json.dumps(fields, ensure_ascii=False),
        compute_digest(fields),
        compute_reach_id(agent, intent_fields["id"]),
    )
    call_fields: dict[str, Any] = {name: fields.get(name) for name in ("id", "agent", "time", "session", "tool")}
    call = Call(
        **call_fields,
        reach_id=reach_id,
        key_id=agent_key_id,
        digest=digest,
        received_at=1798884000.0,
        routed_at=1798884000.001,
        deadline=1798887600.0,
        traceparent=f"00-{reach_id}-{reach_id[:16]}-01",
        version="1.2.0",
    )
    target = Target(
        tool=fields["tool"],
        version="1.2.0",
        service=service,
        service_version="1.2.0",
        effect="read",
        params=fields["params"],
        repeatable=True,
        timeout_s=8.0,
    )
    message = signer.sign_invocation(call, target, {connector_key_id: connector_key}, claim=False)
    invocation = Invocation.from_json(message.value)
    assert invocation.sealed_keys
    result = call.build_result(Outcome(status="ok", payload=payload))
    return {
        "agent_key": agent_key,
        "connector_key": connector_key,
        "intent": {
            "topic": topics.intents,
            "value": value,
            "signature": keys.sign(agent_key, topics.intents, value.encode()),
        },
        "digest": digest,
        "reach_id": reach_id,
        "invocation": _describe_message(message),
        "invocation_signature": keys.sign(connector_key, message.topic, message.value),
        "seal_context": invocation.seal_context,
        "sealed_key": invocation.sealed_keys[connector_key_id],
        "result_key": keys.derive_result_key(agent_key, call.id, digest),
        "result": _describe_message(signer.sign_result(call, result)),
        "result_signature": keys.sign(
            keys.derive_result_key(agent_key, call.id, digest), topics.get_results_topic(agent), encode(result)
        ),
    }


def build_test_vectors() -> dict[str, Any]:
    text = {"id": "订单-é-7", "session": "chat-17", "params": {"sku": "P-1000", "note": '还有货吗 "📦"\n', "max": 2.5}}
    cases = [_build_test_vector("", {"id": "a1", "params": {"sku": "P-1000"}}, {"available": 42})]
    cases.append(_build_test_vector("staging", text, {"available": 0, "bin": "三号仓 📦"}))
    # A result key that begins with a zero catches code that drops it when it turns a number into hex.
    candidates = (
        _build_test_vector("", {"id": f"z{n}", "params": {"sku": "P-1"}}, {"available": 1}) for n in range(10_000)
    )
    cases.append(next(case for case in candidates if case["result_key"].startswith("00")))
    return {"secret": FAKE_SECRET, "cases": cases}


def render_files() -> dict[str, str]:
    """Return the text of each file, by its path in the output directory."""
    documents = {name: build_json_schema(model) for name, model in MODELS.items()}
    documents |= {
        "manifest": build_manifest_schema(),
        "configuration": build_configuration_schema(),
        "asyncapi": build_asyncapi_document(),
        "vectors": build_test_vectors(),
    }
    return {
        f"{name}.json": json.dumps(document, ensure_ascii=False, indent=2) + "\n"
        for name, document in documents.items()
    }


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def main(directory: Path) -> None:
    """Write the schemas and test vectors into DIRECTORY."""
    for name, text in render_files().items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
