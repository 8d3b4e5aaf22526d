import contextlib
from types import SimpleNamespace

import pytest
import trustme

from common.server import process
from tests.operations.proxy import FaultProxy

TOKEN_SUFFIX = "0123456789abcdef"
READ_TOKEN = f"reader-{TOKEN_SUFFIX}"
WRITE_TOKEN = f"writer-{TOKEN_SUFFIX}"
UNKNOWN_TOKEN = f"unknown-{TOKEN_SUFFIX}"


@pytest.fixture(scope="session")
def auth_files(tmp_path_factory):
    """Paths of a CA, a certificate and key for 127.0.0.1, and a tokens file, with the `serve` options that use them."""
    directory, authority = tmp_path_factory.mktemp("auth"), trustme.CA()
    files = SimpleNamespace(**{name: directory / name for name in ("ca", "cert", "key", "tokens")})
    certificate = authority.issue_cert("127.0.0.1", "localhost")
    authority.cert_pem.write_to_path(files.ca)
    certificate.cert_chain_pems[0].write_to_path(files.cert)
    certificate.private_key_pem.write_to_path(files.key)
    files.tokens.write_text(f"# name, scope, token\ndashboard read {READ_TOKEN}\n\nline-3\tWRITE\t{WRITE_TOKEN}\r\n")
    files.tls_options = "--tls-cert", files.cert, "--tls-key", files.key
    files.token_options = "--tokens-file", files.tokens
    files.serve_options = *files.tls_options, *files.token_options
    return files


@pytest.fixture
def dynamodb_proxy(dynamodb_location, moto_endpoint, monkeypatch):
    """A FaultProxy through which this process and its subprocesses connect to `dynamodb_location`."""
    with contextlib.closing(FaultProxy(moto_endpoint)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def accepted_addresses(monkeypatch):
    """The listen addresses that an in-process `serve` accepted. The server is stubbed out, so no socket is bound."""
    addresses = []
    monkeypatch.setattr(process, "serve_until_signal", lambda _, settings: addresses.append(settings.listen))
    return addresses
