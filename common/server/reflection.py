"""Server reflection that includes the protos' comments, so that `grpcurl describe` prints the API documentation."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pool, text_format
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import Message
from grpc_reflection.v1alpha import reflection, reflection_pb2


def _declare_v1_service() -> Any:
    """grpcio-reflection has only v1alpha. The messages of v1 are the same, in another package."""
    file = FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    file.name = "grpc/reflection/v1/reflection.proto"
    file.ClearField("options")  # they mark v1alpha as deprecated
    text_format.Parse(text_format.MessageToString(file).replace("v1alpha", "v1"), v1_file := FileDescriptorProto())
    return descriptor_pool.Default().AddSerializedFile(v1_file.SerializeToString()).services_by_name["ServerReflection"]


DESCRIPTORS: list[Any] = [_declare_v1_service(), reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]]


class CommentedReflection:
    def __init__(self, service: ServiceDescriptor, other_services: Sequence[str]) -> None:
        service_names = [descriptor.full_name for descriptor in (service, *DESCRIPTORS)]
        self._base_servicer: Any = reflection.aio.ReflectionServicer([*service_names, *other_services])
        self._proto_file_name = service.file.name

    async def server_reflection_info(
        self, requests: AsyncIterator[Message]
    ) -> AsyncGenerator[reflection_pb2.ServerReflectionResponse]:
        v1alpha_requests = (
            reflection_pb2.ServerReflectionRequest.FromString(request.SerializeToString()) async for request in requests
        )
        async for response in self._base_servicer.ServerReflectionInfo(v1alpha_requests, None):
            protos = response.file_descriptor_response.file_descriptor_proto
            for index, proto in enumerate(protos):
                if FileDescriptorProto.FromString(proto).name == self._proto_file_name:
                    protos[index] = self._read_commented_descriptor()
            yield response

    def _read_commented_descriptor(self) -> bytes:
        package, _, path = self._proto_file_name.removesuffix(".proto").partition("/")
        return FileDescriptorSet.FromString((files(package) / f"{path}.binpb").read_bytes()).file[0].SerializeToString()
