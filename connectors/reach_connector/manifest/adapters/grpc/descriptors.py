"""Load protobuf descriptors from .proto files or by gRPC server reflection."""

import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_reflection.v1alpha import reflection_pb2

from reach.protocol.errors import InvalidInput

FileDescriptors = dict[str, descriptor_pb2.FileDescriptorProto]


def compile_protos(files: Sequence[Path], import_paths: Sequence[Path] = ()) -> FileDescriptors:
    """Return the descriptors of `files` and their imports, with comments. Raise InvalidInput if protoc fails."""
    for file in files:
        if not file.is_file():
            raise InvalidInput(f"there is no file {file}")
    includes = dict.fromkeys(path.resolve() for path in (*import_paths, *(file.parent for file in files)))
    with tempfile.TemporaryDirectory() as temporary_directory:
        output = Path(temporary_directory, "descriptors")
        # A subprocess, because protoc writes its errors directly to file descriptor 2.
        command = [sys.executable, "-m", "grpc_tools.protoc", "--include_imports", "--include_source_info"]
        command += [f"--descriptor_set_out={output}", *(f"-I{path}" for path in includes)]
        completed_process = subprocess.run(
            [*command, *(str(file.resolve()) for file in files)], capture_output=True, text=True, errors="replace"
        )
        if completed_process.returncode:
            raise InvalidInput(" ".join(completed_process.stderr.splitlines()[:5]))
        return {file.name: file for file in descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file}


async def query_reflection(channel: Any, query: dict[str, str], **options: Any) -> Any:
    """Send one reflection `query` and return its response. `options` are the RPC's `metadata` and `timeout`."""

    async def query_version(version: str) -> Any:
        # Identical on the wire to a one-message stream, whose write can race with an early rejection and report it as
        # INTERNAL.
        method = channel.unary_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
        request = reflection_pb2.ServerReflectionRequest(**query).SerializeToString()
        replies = [reply async for reply in method(request, **options)]
        return reflection_pb2.ServerReflectionResponse.FromString(b"".join(replies[:1]))

    try:
        return await query_version("v1")
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.UNIMPLEMENTED:
            raise
    return await query_version("v1alpha")


async def fetch_descriptors(channel: Any, symbol: str, **options: Any) -> FileDescriptors:
    """Return the descriptors of the file that defines `symbol` and its imports. Raise InvalidInput if it is unknown."""
    files: FileDescriptors = {}
    query = {"file_containing_symbol": symbol}
    while True:
        reply, previous_file_count = await query_reflection(channel, query, **options), len(files)
        for encoded in reply.file_descriptor_response.file_descriptor_proto:
            file = descriptor_pb2.FileDescriptorProto.FromString(encoded)
            files[file.name] = file
        if len(files) == previous_file_count:
            raise InvalidInput(f"the server does not describe {next(iter(query.values()))}")
        missing = [name for file in files.values() for name in file.dependency if name not in files]
        if not missing:
            return files
        query = {"file_by_filename": missing[0]}


def build_descriptor_pool(files: FileDescriptors) -> Any:
    pool, added_names = descriptor_pool.DescriptorPool(), set[str]()

    def add_files(names: Iterable[str]) -> None:
        for name in names:
            if name not in added_names:
                added_names.add(name)
                add_files(files[name].dependency)
                pool.AddSerializedFile(files[name].SerializeToString())

    add_files(files)
    return pool
