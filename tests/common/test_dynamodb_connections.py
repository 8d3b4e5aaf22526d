"""The DynamoDB backend's HTTP connection pool, on loopback."""

import asyncio
import ssl
from contextlib import aclosing, asynccontextmanager, closing, suppress

import aiohttp
import pytest
import trustme
from aiohttp import web

from common.store.dynamodb import connections
from common.store.dynamodb.connections import TRANSPORT_ERRORS, ConnectionPool


@pytest.fixture
def authority(tmp_path, monkeypatch):
    for name in ("HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    certificate_authority = trustme.CA()
    certificate_authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return certificate_authority, str(tmp_path / "ca.pem")


@asynccontextmanager
async def run_echo_server(authority=None, barrier=None):
    """Run a server that echoes each body in chunks. Yield its URL, and the list of each request's client port."""
    client_ports, ssl_context = [], None

    async def echo_body(request):
        client_ports.append(request.transport.get_extra_info("peername")[1])
        body = await request.content.read()
        if body == b"wait":
            await barrier.wait()
        await (response := web.StreamResponse()).prepare(request)
        await response.write(body[:1])
        await response.write(body[1:])
        return response

    if authority:
        authority.issue_cert("127.0.0.1").configure_cert(ssl_context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    await (runner := web.ServerRunner(web.Server(echo_body), shutdown_timeout=0.01)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl_context).start()
    yield f"{'https' if ssl_context else 'http'}://127.0.0.1:{runner.addresses[0][1]}", client_ports
    await runner.cleanup()


def post_body(pool, body):
    return pool.post_request("host: test\r\n", body)


async def test_tls_connection_is_reused(authority):
    async with (
        run_echo_server(authority[0]) as (url, client_ports),
        aclosing(ConnectionPool(url, authority[1])) as pool,
    ):
        for body in (b"small", bytes(16_000_000), b"again"):
            assert await post_body(pool, body) == (200, body)
    assert len(set(client_ports)) == 1


async def test_untrusted_certificate_is_rejected(authority):
    async with run_echo_server(authority[0]) as (url, client_ports), aclosing(ConnectionPool(url, None)) as pool:
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await post_body(pool, b"secret")
    assert client_ports == []


@asynccontextmanager
async def run_proxy(response_head, authority=None):
    """Run a proxy that responds with `response_head` and opens the tunnel. Yield its address and its requests."""
    proxy_requests, ssl_context = [], None

    async def copy_stream(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def handle_connect(reader, writer):
        proxy_requests.append((await reader.readuntil(b"\r\n\r\n")).decode().splitlines())
        port = int(proxy_requests[-1][0].split()[1].rpartition(":")[2])
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(response_head + b"\r\n\r\n")
        await asyncio.gather(copy_stream(reader, upstream_writer), copy_stream(upstream_reader, writer))

    if authority:
        authority.issue_cert("127.0.0.1").configure_cert(ssl_context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    async with await asyncio.start_server(handle_connect, "127.0.0.1", ssl=ssl_context) as proxy:
        yield f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}", proxy_requests


@asynccontextmanager
async def run_raw_server(raw_response):
    """Run a server that sends `raw_response` once on each connection. Yield a pool, and a queue of disconnections."""
    disconnections = asyncio.Queue()

    async def send_response(reader, writer):
        with closing(writer):
            await reader.readuntil(b"body")
            writer.write(raw_response)
            await reader.read()
            disconnections.put_nowait(None)

    async with await asyncio.start_server(send_response, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with aclosing(ConnectionPool(url, None)) as pool, asyncio.timeout(5):
            yield pool, disconnections


@pytest.mark.parametrize("response_head", [b"HTTP/1.1 200 OK", b"HTTP/1.0 200 OK\r\ncontent-length: 0"])
@pytest.mark.parametrize("scheme", ["", "https://"])
async def test_https_proxy_is_used(authority, monkeypatch, response_head, scheme):
    async with (
        run_proxy(response_head, scheme and authority[0]) as (proxy_address, proxy_requests),
        run_echo_server(authority[0]) as (url, _),
    ):
        monkeypatch.setenv("HTTPS_PROXY", f"{scheme}ann:p%40ss@{proxy_address}")
        async with aclosing(ConnectionPool(url, authority[1])) as pool:
            assert [await post_body(pool, body) for body in (b"one", b"two")] == [(200, b"one"), (200, b"two")]
    (request_lines,) = proxy_requests
    assert request_lines[0] == f"CONNECT {url.removeprefix('https://')} HTTP/1.1"
    assert "Proxy-Authorization: Basic YW5uOnBAc3M=" in request_lines


@pytest.mark.parametrize(
    ("response_head", "error_type"),
    [
        (b"HTTP/1.1 407 Proxy Authentication Required", aiohttp.ClientHttpProxyError),
        (b"HTTP/1.1 200 OK", aiohttp.ClientConnectorCertificateError),
    ],
)
async def test_failed_tunnel_sends_no_request(authority, monkeypatch, response_head, error_type):
    async with run_proxy(response_head) as (proxy_address, _), run_echo_server(trustme.CA()) as (url, client_ports):
        monkeypatch.setenv("HTTPS_PROXY", proxy_address)
        async with aclosing(ConnectionPool(url, authority[1])) as pool:
            with pytest.raises(error_type):
                await post_body(pool, b"secret")
    assert client_ports == []


@pytest.mark.parametrize(
    "raw_response",
    [
        b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\nok",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\ncontent-length: 2\r\n\r\nok",
        b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nokHTTP/1.1 408 Request Timeout\r\ncontent-length: 0\r\n\r\n",
    ],
    ids=["connection: close", "HTTP/1.0", "an unsolicited response"],
)
async def test_unusable_connection_is_not_reused(raw_response):
    async with run_raw_server(raw_response) as (pool, _):
        assert [await post_body(pool, b"body") for _ in range(2)] == [(200, b"ok")] * 2


async def test_unsolicited_response_on_idle_connection_is_discarded():
    async with run_echo_server() as (url, client_ports), aclosing(ConnectionPool(url, None)) as pool:
        await post_body(pool, b"one")
        (((idle_protocol, _),),) = pool._connector._conns.values()
        idle_protocol.data_received(b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nstale")
        with pytest.raises(aiohttp.ServerDisconnectedError):
            await post_body(pool, b"two")
        assert await post_body(pool, b"two") == (200, b"two")
    assert len(set(client_ports)) == 2


async def test_idle_connection_is_closed(monkeypatch):
    monkeypatch.setattr(connections, "IDLE_TIMEOUT_SECONDS", 0.01)
    async with run_raw_server(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok") as (pool, disconnections):
        await post_body(pool, b"body")
        await disconnections.get()
        assert await post_body(pool, b"body") == (200, b"ok")


async def test_stalled_response_times_out(monkeypatch):
    monkeypatch.setattr(connections, "RESPONSE_TIMEOUT_SECONDS", 0.2)
    async with run_raw_server(b"HTTP/1.1 200 OK\r\n") as (pool, _):
        with pytest.raises(TimeoutError):
            await post_body(pool, b"body")


async def test_cancelled_request_closes_connection():
    barrier = asyncio.Barrier(2)
    async with run_echo_server(barrier=barrier) as (url, client_ports), aclosing(ConnectionPool(url, None)) as pool:
        request_task = asyncio.create_task(post_body(pool, b"wait"))
        await barrier.wait()
        request_task.cancel()
        await asyncio.wait([request_task])
        assert await post_body(pool, b"next") == (200, b"next")
    assert len(set(client_ports)) == 2


@pytest.mark.parametrize(
    "raw_response", [b"", b"SSH-2.0-other\r\n\r\n", b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\ncut"]
)
async def test_malformed_response_raises_transport_error(raw_response):
    async def send_response(reader, writer):
        await reader.readuntil(b"body")
        writer.write(raw_response)
        writer.close()

    async with await asyncio.start_server(send_response, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with aclosing(ConnectionPool(url, None)) as pool:
            with pytest.raises(TRANSPORT_ERRORS):
                await post_body(pool, b"body")
