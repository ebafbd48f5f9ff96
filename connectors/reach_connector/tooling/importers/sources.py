"""Detect the format of a description and run its importer. Importers that need an extra are loaded on demand."""

import re
import urllib.request
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit

from reach.protocol import limits
from reach.protocol.errors import InvalidInput
from reach_connector.tooling.importers.formats import mcp_tools
from reach_connector.tooling.importers.formats.openapi.importer import OpenApiImporter
from reach_connector.tooling.importers.models import ImportOptions, JsonObject, ManifestDraft, UnsupportedOperationError
from reach_connector.tooling.importers.overlays import apply_overlays, get_edits
from reach_connector.tooling.importers.schema.references import parse_document, unquote_flags

FETCH_TIMEOUT_S = 30
EXTRA_BY_MODULE = {"zeep": "soap", "lxml": "soap", "grpc": "grpc", "google": "grpc", "mcp": "mcp"}
XML_START = re.compile(rb"[\xef\xbb\xbf\xff\xfe\x00\s]*<")


def read_draft(options: ImportOptions) -> ManifestDraft:
    try:
        draft = _run_importer(options)
    except ModuleNotFoundError as error:
        if extra := EXTRA_BY_MODULE.get(re.split(r"[._]", str(error.name))[0]):
            raise InvalidInput(f"Importing this needs {error.name}: pip install 'reach-bus[{extra}]'") from None
        raise
    if options.overlays and not draft.has_overlays_applied:
        _apply_overlays_by_name(draft)
    return draft


def _apply_overlays_by_name(draft: ManifestDraft) -> None:
    """Apply overlays to a `draft` that is not from OpenAPI. Their target document is `{operations: {NAME: {}}}`."""
    document: JsonObject = {"operations": {operation.name: {} for operation in draft.operations}}
    document, draft.unmatched_actions = apply_overlays(document, draft.options.overlays)
    nodes = document.get("operations")
    nodes = nodes if isinstance(nodes, dict) else {}
    draft.edits = get_edits(document)
    draft.operations = [
        replace(operation, edits=get_edits(nodes[operation.name]))
        for operation in draft.operations
        if isinstance(nodes.get(operation.name), dict)
    ]


def _run_importer(options: ImportOptions) -> ManifestDraft:
    spec, source_format = options.spec, options.format
    is_url = spec.startswith(("http://", "https://"))
    if is_url and "@" in urlsplit(spec).netloc:
        raise InvalidInput("An address may not hold credentials; save the description as a file, or use --token-env.")
    if spec.startswith(("grpc://", "grpcs://")) or (is_url and source_format == "proto"):
        from reach_connector.tooling.importers.formats import proto

        return proto.import_grpc_server(options)
    looks_like_mcp = spec.startswith("stdio:") or (is_url and spec.rstrip("/").endswith("/mcp"))
    if (source_format == "mcp" and not re.fullmatch(r"\S+\.(json|ya?ml)", spec)) or (
        source_format is None and looks_like_mcp
    ):
        return mcp_tools.import_mcp_server(options)
    content, media_type = _fetch_document(spec) if is_url else (_read_file(spec), "")
    if source_format == "proto" or (source_format is None and not is_url and spec.lower().endswith(".proto")):
        from reach_connector.tooling.importers.formats import proto

        return proto.import_proto_file(options)
    if source_format == "wsdl" or (source_format is None and XML_START.match(content)):
        from reach_connector.tooling.importers.formats.wsdl import WsdlImporter

        return WsdlImporter(options).draft
    document = parse_document(content, spec, is_json=media_type.endswith("json"))
    if isinstance(document, dict) and document.keys() & {"openapi", "swagger"}:
        unquote_flags(document)
        document, unmatched_actions = apply_overlays(document, options.overlays)
        try:
            draft = OpenApiImporter(options, document, None if is_url else Path(spec)).draft
        except (AttributeError, TypeError, ValueError, UnsupportedOperationError) as error:
            raise InvalidInput(f"{spec} has malformed servers, components or paths ({error}).") from None
        draft.edits, draft.unmatched_actions, draft.has_overlays_applied = get_edits(document), unmatched_actions, True
        return draft
    listing = document.get("result", document) if isinstance(document, dict) else None
    if isinstance(listing, dict) and isinstance(listing.get("tools"), list) and "service_name" not in listing:
        return mcp_tools.import_mcp_tool_list(options, listing["tools"], "", options.endpoint, options.token_auth)
    raise InvalidInput(
        f"{spec} is not OpenAPI (it has no `openapi` or `swagger` key), WSDL, proto or an MCP tool list."
    )


def _read_file(spec: str) -> bytes:
    try:
        return Path(spec).read_bytes()
    except OSError as error:
        hint = " For an MCP server's command, write 'stdio:COMMAND'." if " " in spec else ""
        raise InvalidInput(f"Cannot read {spec}: {error.strerror}.{hint}") from None


class _NoRedirectHandler(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _fetch_document(url: str) -> tuple[bytes, str]:
    try:
        with urllib.request.build_opener(_NoRedirectHandler).open(url, timeout=FETCH_TIMEOUT_S) as response:
            content: bytes = response.read(limits.MANIFEST_BYTES + 1)
            media_type = response.headers.get_content_type()
    except (OSError, HTTPException, ValueError) as error:
        if isinstance(error, urllib.request.HTTPError):
            error.close()
        raise InvalidInput(f"Cannot fetch {url}: {error}. If it is an MCP server, add --format mcp.") from None
    if len(content) > limits.MANIFEST_BYTES:
        raise InvalidInput(f"{url} is over the limit of {limits.MANIFEST_BYTES} bytes.")
    return content, media_type
