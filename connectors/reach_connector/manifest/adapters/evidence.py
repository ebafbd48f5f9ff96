"""Map Dubbo, gRPC, SOAP and JSON-RPC errors to Evidence. An error that is not listed proves nothing about a write."""

from reach_connector.service.classification import Evidence
from reach_connector.transport.http_observation import get_http_evidence

# By gRPC's status code guide, only an application returns the rejections. Of the others, the libraries also return
# RESOURCE_EXHAUSTED, OUT_OF_RANGE and UNIMPLEMENTED for a response that they cannot deliver, and a handler passes
# on the authorization errors of the services that it calls.
GRPC_EVIDENCE = {
    **dict.fromkeys(
        ["INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "FAILED_PRECONDITION", "ABORTED"], Evidence.REJECTION
    ),
    **dict.fromkeys(
        ["UNAUTHENTICATED", "PERMISSION_DENIED", "OUT_OF_RANGE", "UNIMPLEMENTED", "RESOURCE_EXHAUSTED"],
        Evidence.PERMANENT_ERROR,
    ),
    **dict.fromkeys(["UNAVAILABLE", "CANCELLED"], Evidence.GATEWAY_ERROR),
    "DEADLINE_EXCEEDED": Evidence.TIMEOUT,
}
GRPC_ERROR_CODES = {"UNAUTHENTICATED": "backend_auth", "PERMISSION_DENIED": "backend_auth", "NOT_FOUND": "not_found"}

SOAP_REJECTIONS = frozenset(("Client", "Sender", "VersionMismatch", "MustUnderstand", "DataEncodingUnknown"))

# "Invalid params" (-32602) is no rejection: the Python SDK sends it for any ValidationError that a handler raises.
JSON_RPC_EVIDENCE = {-32601: Evidence.REJECTION, -32602: Evidence.PERMANENT_ERROR}


def get_dubbo_evidence(status: int) -> Evidence:
    """Return the evidence of `status`, which is never a rejection.

    Triple maps every RpcException to a 4xx status, including one that is thrown after the method has committed.
    """
    evidence = get_http_evidence(status)
    return Evidence.PERMANENT_ERROR if evidence is Evidence.REJECTION else evidence


def get_grpc_evidence(code: str) -> Evidence:
    return GRPC_EVIDENCE.get(code, Evidence.TRANSIENT_ERROR)


def get_soap_fault_evidence(code: str) -> Evidence:
    """Return the evidence of the fault `code` (without prefix). SOAP 1.1 adds subcodes, as in Client.Auth."""
    return Evidence.REJECTION if code.partition(".")[0] in SOAP_REJECTIONS else Evidence.TRANSIENT_ERROR


def get_json_rpc_evidence(code: int) -> Evidence:
    return JSON_RPC_EVIDENCE.get(code, Evidence.TRANSIENT_ERROR)
