"""Named bearer tokens, each with a scope."""

import hashlib
import re
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.descriptor_pb2 import MethodOptions

from common.errors import InvalidArgument, PermissionDenied, Unauthenticated

TOKEN_LINE = re.compile(r"(?P<name>\S{1,64})\s+(?P<scope>read|station|write)\s+(?P<token>[!-~]{16,512})", re.IGNORECASE)

current_principal: ContextVar[str] = ContextVar("current_principal", default="")
"""The name of the current call's token. Empty if the server has no tokens file."""


@dataclass(frozen=True)
class Grant:
    principal: str
    scope: str


_current_scope: ContextVar[str] = ContextVar("current_scope", default="write")


def is_write_method(method: MethodDescriptor) -> bool:
    """Return True unless the proto declares NO_SIDE_EFFECTS, so a new RPC is denied to read tokens by default."""
    return method.GetOptions().idempotency_level != MethodOptions.NO_SIDE_EFFECTS


def require_write_scope(action: str) -> None:
    """Raise PermissionDenied if the call has a `station` token, which may write but may not perform `action`."""
    if _current_scope.get() != "write":
        raise PermissionDenied(
            f"the token named {current_principal.get()} has the scope {_current_scope.get()}, and may not {action}",
            reason="WRITE_SCOPE_REQUIRED",
        )


class TokenAuthorizer:
    """Stores only token digests, so neither a dump of this object nor the timing of a lookup reveals a token."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._grants_by_digest = _read_grants(path)
        if not self._grants_by_digest:
            raise InvalidArgument(f"{path} contains no tokens")

    def reload_tokens(self) -> None:
        """Read the file again, or raise InvalidArgument and keep the previous tokens. An empty file revokes all."""
        self._grants_by_digest = _read_grants(self.path)

    def authorize(self, metadata: Iterable[tuple[str, str | bytes]], *, requires_write: bool) -> None:
        """Set `current_principal` from the call's token, or raise Unauthenticated or PermissionDenied."""
        header = next((value for key, value in metadata if key == "authorization"), "")
        scheme, _, token = str(header).partition(" ")
        grant = self._grants_by_digest.get(_hash_token(token.strip())) if scheme.lower() == "bearer" else None
        if grant is None:
            raise Unauthenticated("this call needs a known token, as `authorization: Bearer TOKEN`")
        current_principal.set(grant.principal)
        _current_scope.set(grant.scope)
        if requires_write and grant.scope == "read":
            raise PermissionDenied(f"the token named {grant.principal} may only read")


def _read_grants(path: Path) -> dict[bytes, Grant]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(f"cannot read the tokens file {path} ({type(error).__name__})") from None
    grants_by_digest: dict[bytes, Grant] = {}
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        fields = TOKEN_LINE.fullmatch(line)
        if fields is None:
            raise InvalidArgument(
                f"{path}, line {line_number}: expected NAME read|station|write TOKEN, "
                "with a token of 16 or more characters"
            )
        digest = _hash_token(fields["token"])
        if digest in grants_by_digest:
            raise InvalidArgument(f"{path}, line {line_number}: an earlier line has the same token")
        grants_by_digest[digest] = Grant(fields["name"], fields["scope"].lower())
    return grants_by_digest


def _hash_token(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
