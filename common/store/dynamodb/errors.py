"""Translates DynamoDB's error responses."""

from typing import NoReturn

import msgspec

from common.errors import FailedPrecondition, TracegridError
from common.store.base import ConditionFailed, MissingTable

UNPROCESSED = "unprocessed"
"""The cause of a retry of the items that a batch request left unprocessed."""

THROTTLING_CAUSES = {
    UNPROCESSED,
    "HTTP 429",
    "LimitExceededException",
    "ProvisionedThroughputExceeded",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "ThrottlingError",
    "ThrottlingException",
}
RETRYABLE_ERROR_CODES = THROTTLING_CAUSES | {
    "InternalServerError",
    "ReplicatedWriteConflictException",
    "RequestExpired",  # each attempt is signed again
    "RequestTimeout",
    "RequestTimeoutException",
    "TransactionConflict",
    "TransactionConflictException",
    "TransactionInProgressException",
}
ACCESS_DENIED_ERROR_CODES = {
    "AccessDeniedException",
    "ExpiredTokenException",
    "IncompleteSignature",
    "IncompleteSignatureException",
    "InvalidClientTokenId",
    "InvalidSignatureException",
    "MissingAuthenticationTokenException",
    "NotAuthorized",
    "OptInRequired",
    "UnrecognizedClientException",
}


class RequestRejected(Exception):
    """DynamoDB rejected a request as invalid. The message may quote stored data, so it is only logged."""


class TransientError(Exception):
    """One attempt failed, and may be repeated. `is_cancellation` means that a transaction was certainly not applied."""

    def __init__(self, cause: str, *, is_cancellation: bool = False) -> None:
        super().__init__(cause)
        self.cause = cause
        self.is_cancellation = is_cancellation


class _CancellationReason(msgspec.Struct):
    Code: str = "None"


class _ErrorResponse(msgspec.Struct):
    type: str = msgspec.field(name="__type", default="")
    CancellationReasons: list[_CancellationReason] = []


def raise_response_error(action: str, status: int, response_body: bytes, table_name: str) -> NoReturn:
    if status >= 500 or status in (408, 429):
        raise TransientError(f"HTTP {status}")
    try:
        error_response = msgspec.json.decode(response_body, type=_ErrorResponse)
    except msgspec.DecodeError:
        raise TracegridError(f"the store's endpoint returned HTTP {status}, and is not DynamoDB") from None
    # A cancelled transaction has one reason for each of its items.
    reason_codes = {reason.Code for reason in error_response.CancellationReasons} - {"None"}
    codes = reason_codes or {error_response.type.rpartition("#")[2]}
    if codes & {"ConditionalCheckFailed", "ConditionalCheckFailedException"}:
        raise ConditionFailed
    if codes <= RETRYABLE_ERROR_CODES:
        raise TransientError(min(codes & THROTTLING_CAUSES or codes), is_cancellation=bool(reason_codes))
    if "ResourceNotFoundException" in codes:
        raise MissingTable(table_name)
    if codes & ACCESS_DENIED_ERROR_CODES:
        raise FailedPrecondition(
            f"AWS denied {action} on {table_name} ({min(codes)}): check the credentials, the policy and the clock",
            reason="STORE_ACCESS_DENIED",
        )
    raise RequestRejected(f"{action} on {table_name}: {response_body[:1000]!r}")
