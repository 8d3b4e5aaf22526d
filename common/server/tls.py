"""A server certificate that can be replaced while the server runs."""

import ssl
from pathlib import Path

import grpc

from common.errors import InvalidArgument


class ServerCertificate:
    def __init__(self, certificate_path: Path, key_path: Path) -> None:
        self.paths = certificate_path, key_path
        self._configuration = self._read_configuration()

    def reload_files(self) -> None:
        """Use the files' current content for new connections, or raise InvalidArgument and keep the previous one."""
        self._configuration = self._read_configuration()

    def create_credentials(self) -> grpc.ServerCredentials:
        """Return credentials for one server. gRPC calls the fetcher before each handshake, and None means no change."""
        applied_configuration = self._configuration

        def fetch_configuration() -> grpc.ServerCertificateConfiguration | None:
            nonlocal applied_configuration
            if self._configuration is applied_configuration:
                return None
            applied_configuration = self._configuration
            return applied_configuration

        return grpc.dynamic_ssl_server_credentials(applied_configuration, fetch_configuration)  # type: ignore[arg-type]

    def _read_configuration(self) -> grpc.ServerCertificateConfiguration:
        certificate_path, key_path = self.paths
        try:
            # Validate with `ssl` first, because gRPC does not report why it rejects a certificate or a key.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate_path, key_path, password="")
            return grpc.ssl_server_certificate_configuration([(key_path.read_bytes(), certificate_path.read_bytes())])
        except OSError as error:
            raise InvalidArgument(
                f"{certificate_path} and {key_path} are not a PEM certificate and its key: {error}"
            ) from error
