"""Reads the `google.rpc` details of a failed RPC."""

from typing import Any, NamedTuple

import grpc
from google.rpc.error_details_pb2 import ErrorInfo, ResourceInfo
from google.rpc.status_pb2 import Status

STATUS_METADATA_KEY = "grpc-status-details-bin"


class ErrorDetails(NamedTuple):
    """`id_count` exceeds `len(ids)` if the error concerns more ids than gRPC's metadata limit allows."""

    reason: str
    ids: list[str]
    id_count: int


def get_error_details(error: grpc.RpcError) -> ErrorDetails:
    """Return the reason and ids of `error`. If the server sent none, the reason is the name of the status."""
    metadata: Any = error.trailing_metadata() or ()
    serialized_status = next((value for key, value in metadata if key == STATUS_METADATA_KEY), b"")
    error_info, resource, ids = ErrorInfo(reason=error.code().name), ResourceInfo(), []
    for detail in Status.FromString(serialized_status).details:
        if detail.Unpack(resource):
            ids.append(resource.resource_name)
        else:
            detail.Unpack(error_info)
    return ErrorDetails(error_info.reason, ids, int(error_info.metadata.get("id_count", 0)))
