"""Errors whose messages are sent to the caller. The message of any other exception is only logged."""

from collections.abc import Iterable


class TracegridError(Exception):
    """An error whose message names the cause and is safe to show to the caller.

    `reason` is an UPPER_SNAKE_CASE constant that programs branch on, so a released one never changes. docs/errors.md
    lists each. Without one, the caller receives the name of the status. `ids` are the components, lots, holds or
    datasets concerned, in the order that the docs give for the reason.
    """

    def __init__(self, message: object, *, reason: str = "", ids: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.reason = reason
        self.ids = tuple(ids)


class InvalidArgument(TracegridError):
    """A request or file is malformed, or exceeds a limit."""


class NotFound(TracegridError):
    """The requested resource does not exist."""


class AlreadyExists(TracegridError):
    """The resource to create already exists."""


class FailedPrecondition(TracegridError):
    """The request is well-formed, but the stored state does not allow it."""


class Aborted(TracegridError):
    """The request was based on stale data. Read again, then retry."""


class Unavailable(TracegridError):
    """A transient error. The same request may succeed later."""


class DataLoss(TracegridError):
    """Stored data is corrupt."""


class Unauthenticated(TracegridError):
    """The call has no valid token."""


class PermissionDenied(TracegridError):
    """The token's scope does not permit the call."""


def truncate_text(text: str, max_characters: int) -> str:
    """Omit the middle of a long message. Its start names the subject, and its end often states the cause."""
    if len(text) <= max_characters:
        return text
    kept_count = max_characters // 2
    return f"{text[:kept_count]}[{len(text) - 2 * kept_count:,} characters omitted]{text[-kept_count:]}"
