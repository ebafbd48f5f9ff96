"""Load a connector file as a Service."""

from pathlib import Path

from reach.manifest import parse_manifest
from reach.manifest.values import validate_endpoint
from reach.protocol.errors import InvalidInput
from reach_connector.python.discovery import find_connector
from reach_connector.service.service import Service


def load_service(path: Path, *, endpoint: str | None = None, name: str | None = None) -> Service:
    """Load the manifest or Python connector file at `path`. Raises InvalidInput if it is unreadable or invalid.

    `endpoint` overrides the backend's address. `name` is the tool id of a BaseConnector subclass.
    """
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    if path.suffix.lower() == ".py":
        connector = find_connector(path, name)
        connector.endpoint = endpoint or connector.endpoint
        service = connector.service()
        service.spec.endpoint = validate_endpoint(endpoint)
        return service
    # Imported here, so that a Python connector does not load the adapters and auth plugins.
    from reach_connector.manifest.backend import ManifestBackend

    manifest = parse_manifest(content, str(path), endpoint=endpoint)
    return Service(manifest.get_contract(), manifest.notes, ManifestBackend(manifest, path.resolve().parent), manifest)
