"""A server's settings, and the validation that rejects unsafe combinations."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path

from common.errors import InvalidArgument

MAX_REQUEST_BYTES = 16 * 1024 * 1024
DEFAULT_CACHE_MB = 128
DEFAULT_MAX_CALLS = 512
DEFAULT_MAX_CONNECTION_AGE_SECONDS = 300


@dataclass(frozen=True)
class ServerSettings:
    store: str
    listen: str
    store_is_default: bool = False
    workers: int = 1
    cache_mb: int = DEFAULT_CACHE_MB
    max_calls: int = DEFAULT_MAX_CALLS
    max_connection_age: int = DEFAULT_MAX_CONNECTION_AGE_SECONDS
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tokens_file: Path | None = None
    insecure: bool = False
    health_listen: str | None = None
    metrics_listen: str | None = None
    log_level: str = "info"

    def __post_init__(self) -> None:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidArgument("--tls-cert and --tls-key must be given together")
        tcp_address = None if self.listen.startswith("unix:") else self.listen
        addresses = (tcp_address, self.health_listen, self.metrics_listen)
        ports = [split_address(address)[1] for address in addresses if address]
        if any(port and ports.count(port) > 1 for port in ports):
            raise InvalidArgument(
                "each of --listen, --health-listen and --metrics-listen needs a different port, "
                f"but their ports are {ports}"
            )
        if tcp_address is None or _is_loopback(split_address(tcp_address)[0]):
            return
        if self.store_is_default:
            raise InvalidArgument(f"to listen on {self.listen}, name the store with --store or TRACEGRID_STORE")
        if not (self.insecure or (self.tls_cert and self.tokens_file)):
            raise InvalidArgument(
                f"{self.listen} is not a loopback address, so it needs --tls-cert, --tls-key and --tokens-file; "
                "pass --insecure if the port is protected by other means"
            )


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and int(port) < 65536):
        raise InvalidArgument(f"the address {address!r} is not HOST:PORT, such as 127.0.0.1:50051")
    return host.strip("[]"), int(port)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
