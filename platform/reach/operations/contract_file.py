"""Reading the contract of a connector that is not written with the Python SDK."""

from pathlib import Path

from pydantic import ValidationError

from reach.manifest.values import convert_yaml_numbers, validate_endpoint
from reach.protocol.errors import InvalidInput, describe_validation_error
from reach.protocol.tool import ServiceSpec
from reach.protocol.yaml_loader import load_yaml


def read_contract(path: Path, endpoint: str | None) -> ServiceSpec:
    """Return the contract in `path`, with `endpoint` if it is given. Raise InvalidInput if it is not valid."""
    try:
        spec = ServiceSpec.model_validate(convert_yaml_numbers(load_yaml(path.read_bytes(), str(path))))
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError as error:
        raise InvalidInput(f"{path}: {describe_validation_error(error)}") from None
    spec.endpoint = validate_endpoint(endpoint or spec.endpoint)
    return spec
