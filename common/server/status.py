"""Translates an error to a gRPC status with `google.rpc` details."""

import string
from typing import cast
from urllib.parse import quote, unquote

import grpc
from google.protobuf.any import pack
from google.rpc.error_details_pb2 import ErrorInfo, ResourceInfo
from google.rpc.status_pb2 import Status
from grpc_status import rpc_status

from common import errors

STATUS_BY_ERROR_TYPE: dict[type[Exception], grpc.StatusCode] = {
    errors.InvalidArgument: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.AlreadyExists: grpc.StatusCode.ALREADY_EXISTS,
    errors.FailedPrecondition: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Aborted: grpc.StatusCode.ABORTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.DataLoss: grpc.StatusCode.DATA_LOSS,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.PermissionDenied: grpc.StatusCode.PERMISSION_DENIED,
    errors.TracegridError: grpc.StatusCode.INTERNAL,
}
ERROR_DOMAIN = "tracegrid"

# Clients accept 8,192 bytes of metadata. The message is sent percent-encoded, and again inside the Status, which base64
# enlarges by a third: 2,400 + 5,200 bytes, which leaves space for the header names.
MAX_ENCODED_MESSAGE_BYTES = 2400
MAX_STATUS_BYTES = 3900
UNENCODED_CHARACTERS = " " + string.punctuation.replace("%", "")


def translate_error(error: Exception) -> grpc.Status:
    """Return a status with an ErrorInfo, and a ResourceInfo for each of the first ids within MAX_STATUS_BYTES."""
    if not isinstance(error, errors.TracegridError):
        error = errors.TracegridError("internal error: the server's log has the details")
    code = next(STATUS_BY_ERROR_TYPE[base] for base in type(error).__mro__ if base in STATUS_BY_ERROR_TYPE)
    error_info = ErrorInfo(
        reason=error.reason or code.name, domain=ERROR_DOMAIN, metadata={"id_count": str(len(error.ids))}
    )
    status = Status(code=code.value[0], message=_truncate_message(str(error)), details=[pack(error_info)])
    for id in error.ids:
        status.details.append(pack(ResourceInfo(resource_name=id)))
        if status.ByteSize() > MAX_STATUS_BYTES:
            del status.details[-1]
            break
    return cast("grpc.Status", rpc_status.to_status(status))


def _truncate_message(message: str) -> str:
    encoded = quote(message[: MAX_ENCODED_MESSAGE_BYTES + 1], safe=UNENCODED_CHARACTERS, errors="replace")
    if len(encoded) > MAX_ENCODED_MESSAGE_BYTES:
        encoded = encoded[: MAX_ENCODED_MESSAGE_BYTES - len("...")]
        if "%" in encoded[-2:]:  # a partial escape
            encoded = encoded.rpartition("%")[0]
        encoded += "..."
    return unquote(encoded, errors="ignore")
