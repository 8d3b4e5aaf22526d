"""AWS Signature Version 4 for DynamoDB's only request form: a JSON POST with no query string.

botocore's `SigV4Auth.add_auth` gives the same signature, but canonicalizing a general request takes several times
the CPU.
"""

import hashlib
import hmac
import time
from functools import lru_cache

from botocore.credentials import ReadOnlyCredentials
from yarl import URL

ALGORITHM = "AWS4-HMAC-SHA256"


def build_signed_headers(url: URL, region: str, credentials: ReadOnlyCredentials, action: str, body: bytes) -> str:
    """Return header lines, each of which ends with CRLF."""
    return _get_signer(url, region, credentials, action, int(time.time())).sign_body(body)


class _Signer:
    """The steps of a signature that do not depend on the body, which the requests of one second share."""

    def __init__(self, url: URL, region: str, credentials: ReadOnlyCredentials, action: str, unix_time: int) -> None:
        timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(unix_time))
        headers = {  # sorted by name, as the canonical request requires
            "content-type": "application/x-amz-json-1.0",
            "host": url.host_port_subcomponent or "",
            "x-amz-date": timestamp,
            **({"x-amz-security-token": credentials.token} if credentials.token else {}),
            "x-amz-target": f"DynamoDB_20120810.{action}",
        }
        header_names, scope = ";".join(headers), f"{timestamp[:8]}/{region}/dynamodb/aws4_request"
        canonical_headers = "".join(f"{name}:{value}\n" for name, value in headers.items())
        self._canonical_request_prefix = f"POST\n{url.raw_path}\n\n{canonical_headers}\n{header_names}\n"
        signing_key = _derive_signing_key(credentials.secret_key, scope)
        self._signature_prefix = hmac.new(signing_key, f"{ALGORITHM}\n{timestamp}\n{scope}\n".encode(), "sha256")
        self._headers_prefix = "".join(f"{name}: {value}\r\n" for name, value in headers.items()) + (
            f"authorization: {ALGORITHM} Credential={credentials.access_key}/{scope}, SignedHeaders={header_names}"
        )

    def sign_body(self, body: bytes) -> str:
        canonical_request = self._canonical_request_prefix + hashlib.sha256(body).hexdigest()
        signature = self._signature_prefix.copy()
        signature.update(hashlib.sha256(canonical_request.encode()).hexdigest().encode())
        return f"{self._headers_prefix}, Signature={signature.hexdigest()}\r\n"


_get_signer = lru_cache(maxsize=16)(_Signer)


def _derive_signing_key(secret_key: str, scope: str) -> bytes:
    """Chain one HMAC for each element of `scope`: the date, the region, the service and "aws4_request"."""
    key = f"AWS4{secret_key}".encode()
    for element in scope.split("/"):
        key = hmac.digest(key, element.encode(), "sha256")
    return key
