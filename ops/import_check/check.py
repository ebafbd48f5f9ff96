"""Check that every operation of an OpenAPI, Swagger or WSDL description yields a valid request once it is imported.

    python ops/import_check/check.py DESCRIPTION...

Each tool is called twice on a local server, with only its required parameters and with its optional ones too. An
independent validator then checks the requests against the description, and if they fail, against a copy whose
contradictions are relaxed (see relaxation.py). The exit status is 1 if a request fails both. A tool is partly valid
if some request of it passes as described, and the rest once relaxed.
"""

import asyncio
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from aiohttp import web
from aiohttp.test_utils import RawTestServer
from samples import ParameterSampler
from validators import RequestValidator, load_validator
from werkzeug.datastructures import Headers
from werkzeug.test import EnvironBuilder
from werkzeug.wrappers import Request

from reach.protocol.errors import ReachError
from reach.protocol.tool import ToolSpec
from reach_connector import CallContext, Service, load_service
from reach_connector.tooling.importers import ImportOptions, import_spec


class RequestRecorder:
    def __init__(self) -> None:
        self.requests: list[Request] = []

    async def handle_request(self, request: web.BaseRequest) -> web.Response:
        path, _, query = request.raw_path.partition("?")
        headers = Headers([(name.decode(), value.decode()) for name, value in request.raw_headers])
        builder = EnvironBuilder(
            path,
            base_url=f"http://{request.host}",
            query_string=query,
            method=request.method,
            headers=headers,
            data=await request.read(),
        )
        recorded = Request(builder.get_environ())
        recorded.headers = headers  # WSGI would turn an underscore in a name into a hyphen.
        self.requests.append(recorded)
        return web.Response(status=204)


async def _record_requests(
    service: Service, tool: ToolSpec, recorder: RequestRecorder, branch_index: int = 0
) -> list[Request]:
    """Call `tool` with and without its optional parameters, and return the recorded requests.

    Raise LookupError if no sample fits its schema, or ReachError if it sends nothing.
    """
    recorder.requests = []
    for with_optional in (False, True):
        params = ParameterSampler(
            tool.parameters, with_optional=with_optional, branch_index=branch_index
        ).build_parameters()
        request_count = len(recorder.requests)
        try:
            await service.call(tool.tool_id, params, CallContext("0" * 32, timeout_s=30))
        except ReachError:
            if len(recorder.requests) == request_count:  # Otherwise the error is caused by the empty reply.
                raise
    return recorder.requests


async def _has_valid_request(
    service: Service, tool: ToolSpec, recorder: RequestRecorder, validate: RequestValidator, endpoint: str
) -> bool:
    """Return True if some `anyOf` branch of the body yields a request that passes `validate`."""
    branches = tool.parameters.get("properties", {}).get("body", {}).get("anyOf", [None])
    for branch_index in range(len(branches)):
        requests = await _record_requests(service, tool, recorder, branch_index)
        if any(not validate(request, endpoint) for request in requests):
            return True
    return False


async def _check_tools(file: Path, manifest: Path, recorder: RequestRecorder, base_url: str) -> Counter[str]:
    """Print each validation error, and count the tools that are `valid`, `partly`, `relaxed` and `invalid`."""
    validate, validate_relaxed = (load_validator(file, base_url, relaxed=relaxed) for relaxed in (False, True))
    status_counts = Counter[str]()
    async with load_service(manifest) as service:
        for tool, entry in zip(service.spec.tools, service.manifest.tools, strict=True):
            endpoint = getattr(entry, "endpoint", "")  # A SOAP tool has none.
            try:
                requests = await _record_requests(service, tool, recorder)
                is_valid = not any(validate(request, endpoint) for request in requests)
                errors = (
                    []
                    if is_valid
                    else [message for request in requests for message in validate_relaxed(request, endpoint)]
                )
            except (LookupError, ReachError) as error:
                is_valid, errors = False, [f"nothing was sent: {error}"]
            status = "valid" if is_valid else "invalid" if errors else "relaxed"
            if status == "relaxed" and await _has_valid_request(service, tool, recorder, validate, endpoint):
                status = "partly"
            status_counts[status] += 1
            for message in errors:
                print(f"{file.name}: {tool.tool_id}: {message}")
    return status_counts


async def check_description(file: Path) -> bool:
    """Print the validation errors of the requests of `file` and a summary. Return True if there are none."""
    recorder = RequestRecorder()
    async with RawTestServer(recorder.handle_request) as server:
        base_url = str(server.make_url(""))
        with tempfile.TemporaryDirectory() as directory:
            manifest = Path(directory, "connector.yaml")
            report = import_spec(ImportOptions(str(file), manifest, base_url))
            # No token is fetched, since its address may be the vendor's own.
            text = re.sub(
                r"(?m)^( *)- type: oauth2\n(\1  .*\n)+", r"\1- {type: bearer, token_env: TOKEN}\n", manifest.read_text()
            )
            manifest.write_text(text)
            os.environ.update(dict.fromkeys(re.findall(r"env: (\w+)", text), "placeholder"))
            status_counts = await _check_tools(file, manifest, recorder, base_url)
    for skipped in report.skipped:
        print(f"{file.name}: {skipped['operation']}: skipped: {skipped['reason']}")
    invalid_count = status_counts["invalid"] + len(report.skipped)
    print(
        f"{file.name}: valid: {status_counts['valid']}, partly valid: {status_counts['partly']}, "
        f"valid once relaxed: {status_counts['relaxed']}, invalid: {invalid_count}"
    )
    return not invalid_count


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    warnings.filterwarnings("ignore", "Unsupported scheme type")  # The validator does not check OAuth tokens.
    results = [asyncio.run(check_description(Path(name))) for name in sys.argv[1:]]
    sys.exit(0 if all(results) else 1)
