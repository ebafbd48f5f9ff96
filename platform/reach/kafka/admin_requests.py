"""Kafka's requests for users, ACLs and quotas, sent through aiokafka, whose admin client has no methods for them.

confluent-kafka and kafka-python cannot set quotas either. The layouts are those of Kafka's protocol guide.
"""

from collections.abc import Iterable
from typing import Any

from aiokafka import errors as kafka_errors

from reach.kafka.compat import admin_protocol, define_request, send_admin_request
from reach.kafka.compat import wire_types as wire
from reach.protocol.errors import Unavailable

TEXT, COMPACT_TEXT = wire.String("utf-8"), wire.CompactString("utf-8")
THROTTLE, CODE = ("throttle_time_ms", wire.Int32), ("error_code", wire.Int16)
OUTCOME = (CODE, ("error_message", COMPACT_TEXT))
USER = (("name", COMPACT_TEXT), ("mechanism", wire.Int8))
ENTITY = ("entity", wire.Array(("type", TEXT), ("name", TEXT)))


def _build_flexible_struct(*fields: tuple[str, Any]) -> Any:
    return wire.Schema(*fields, tagged_fields=())


def _build_flexible_array(*fields: tuple[str, Any]) -> Any:
    return wire.CompactArray(_build_flexible_struct(*fields))


DescribeAcls = admin_protocol.DescribeAclsRequest_v1
CreateAcls = admin_protocol.CreateAclsRequest_v1
DeleteAcls = admin_protocol.DeleteAclsRequest_v1
DescribeQuotas = admin_protocol.DescribeClientQuotasRequest_v0
_QUOTA_OPERATIONS = ("ops", wire.Array(("key", TEXT), ("value", wire.Float64), ("remove", wire.Boolean)))
AlterQuotas = define_request(
    "AlterClientQuotas",
    49,
    wire.Schema(("entries", wire.Array(ENTITY, _QUOTA_OPERATIONS)), ("validate_only", wire.Boolean)),
    wire.Schema(THROTTLE, ("entries", wire.Array(CODE, ("error_message", TEXT), ENTITY))),
)
_CREDENTIALS = ("credentials", _build_flexible_array(("mechanism", wire.Int8), ("iterations", wire.Int32)))
DescribeUsers = define_request(
    "DescribeUserScramCredentials",
    50,
    _build_flexible_struct(("users", _build_flexible_array(("name", COMPACT_TEXT)))),
    _build_flexible_struct(
        THROTTLE, *OUTCOME, ("results", _build_flexible_array(("user", COMPACT_TEXT), *OUTCOME, _CREDENTIALS))
    ),
)
_PASSWORD = (("iterations", wire.Int32), ("salt", wire.CompactBytes), ("salted_password", wire.CompactBytes))
AlterUsers = define_request(
    "AlterUserScramCredentials",
    51,
    _build_flexible_struct(
        ("deletions", _build_flexible_array(*USER)), ("upsertions", _build_flexible_array(*USER, *_PASSWORD))
    ),
    _build_flexible_struct(THROTTLE, ("results", _build_flexible_array(("user", COMPACT_TEXT), *OUTCOME))),
)
RESOURCE_NOT_FOUND = 91  # Another hub has already deleted it.


async def send_request(admin: Any, request: Any) -> Any:
    """Send `request` and return the response. Raises Unavailable if Kafka rejects any part of it."""
    response = await send_admin_request(admin, request)
    for code, message in _list_error_codes(response.to_object() if _is_change(request) else vars(response)):
        if code not in (0, RESOURCE_NOT_FOUND):
            raise Unavailable(
                f"Kafka refuses {type(request).__name__}: {message or kafka_errors.for_code(code).__name__} "
                "(it needs an authorizer, and kafka_admin needs Alter and AlterConfigs on the cluster)."
            )
    return response


def _is_change(request: Any) -> bool:
    return not type(request).__name__.startswith("Describe")


def _list_error_codes(fields: dict[str, Any]) -> Iterable[tuple[int, str | None]]:
    parts = [fields] if "error_code" in fields else next(value for value in fields.values() if isinstance(value, list))
    return [(part["error_code"], part["error_message"]) for part in parts]
