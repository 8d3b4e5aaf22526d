"""The address, credentials and channel options of a service."""

import ipaddress
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from grpc.experimental import ChannelOptions

RETRY_POLICY = {
    "maxAttempts": 4,
    "initialBackoff": "0.1s",
    "maxBackoff": "2s",
    "backoffMultiplier": 3,
    "retryableStatusCodes": ["UNAVAILABLE"],
}


@dataclass(frozen=True)
class Endpoint:
    """Connection settings for one service.

    `tls` enables TLS with the system's root certificates, and `ca_file` enables it with those in a PEM file.
    `timeout` is in seconds, and applies to each RPC.
    """

    address: str
    token: str | None = field(default=None, repr=False)
    tls: bool = False
    ca_file: str | Path | None = None
    insecure: bool = False
    timeout: float | None = None
    retry: bool = True

    def __post_init__(self) -> None:
        if self.token and not re.fullmatch(r"[!-~]+", self.token):
            raise ValueError("token must be printable ASCII with no spaces")
        if self.token and not (self.tls or self.ca_file or self.insecure or self._is_local()):
            raise ValueError(f"the token would be sent to {self.address} in clear text: enable TLS, or allow insecure")

    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def open(self, library: Any) -> Any:
        """Open a channel with `library`, which is the module `grpc` or `grpc.aio`."""
        options: list[tuple[str, int | str]] = [
            ("grpc.keepalive_time_ms", 30_000),
            ("grpc.http2.max_pings_without_data", 0),
            # Without this option, a synchronous client starts a thread for each stream.
            (ChannelOptions.SingleThreadedUnaryStream, 1),
        ]
        if self.retry:
            config = {"methodConfig": [{"name": [{}], "retryPolicy": RETRY_POLICY}]}
            options.append(("grpc.service_config", json.dumps(config)))
        if not (self.tls or self.ca_file):
            return library.insecure_channel(self.address, options)
        root_certificates = Path(self.ca_file).read_bytes() if self.ca_file else None
        return library.secure_channel(self.address, grpc.ssl_channel_credentials(root_certificates), options)

    def _is_local(self) -> bool:
        host = self.address.rpartition(":")[0].strip("[]")
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost" or self.address.startswith("unix:")
