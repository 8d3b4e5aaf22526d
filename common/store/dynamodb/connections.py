"""HTTP POST requests to one URL, using aiohttp's connector, TLS and response parser directly.

Bypassing ClientSession halves the CPU time of a small request, and saves about 20% of an uncached call's.

The connector and protocol APIs are undocumented. pyproject.toml therefore bounds aiohttp at the minor release that
tests/common/test_dynamodb_connections.py has passed on.
"""

import asyncio
import ssl
import zlib

import aiohttp
from aiohttp.http import HttpProcessingError
from botocore.utils import get_environ_proxies
from yarl import URL

from common.timers import Timeout, TimerSet

MAX_CONNECTIONS = 256
MAX_UNPOOLED_CONNECTIONS = 64
CONNECT_TIMEOUT_SECONDS = 2
RESPONSE_TIMEOUT_SECONDS = 8
IDLE_TIMEOUT_SECONDS = 15
READ_BUFFER_BYTES = 2**21

TRANSPORT_ERRORS = aiohttp.ClientError, HttpProcessingError, OSError
"""The names of these types and their subclasses are `cause` labels of the retry metric."""


class ConnectionPool:
    def __init__(self, endpoint: str, ca_bundle: str | None) -> None:
        self.url = URL(endpoint)
        uses_tls = self.url.scheme == "https"  # otherwise it is a local emulator, which needs neither setting
        proxy = uses_tls and get_environ_proxies(endpoint).get("https")
        self._connection_template = aiohttp.ClientRequest(
            "POST",
            self.url,
            loop=asyncio.get_running_loop(),
            ssl=ssl.create_default_context(cafile=ca_bundle) if uses_tls and ca_bundle else True,
            proxy=URL(proxy if "://" in proxy else f"http://{proxy}") if proxy else None,
        )
        self._connector = aiohttp.TCPConnector(limit=MAX_CONNECTIONS, keepalive_timeout=IDLE_TIMEOUT_SECONDS)
        self._unpooled_connector = aiohttp.TCPConnector(limit=MAX_UNPOOLED_CONNECTIONS, force_close=True)
        self._connect_timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS)
        self._request_start = f"POST {self.url.raw_path} HTTP/1.1\r\nuser-agent: tracegrid\r\n"
        self._timers = TimerSet()

    async def post_request(self, header_lines: str, body: bytes, *, new_connection: bool = False) -> tuple[int, bytes]:
        """Return the status and the body, or raise one of TRANSPORT_ERRORS. Each of `header_lines` ends with CRLF.

        `new_connection` avoids the idle connections, which a failed host or NAT gateway stalls all at once.
        """
        connector = self._unpooled_connector if new_connection else self._connector
        request = f"{self._request_start}{header_lines}content-length: {len(body)}\r\n\r\n".encode() + body
        with Timeout(self._timers, RESPONSE_TIMEOUT_SECONDS):
            connection = await connector.connect(self._connection_template, [], self._connect_timeout)
            try:
                protocol, transport = connection.protocol, connection.transport
                # `should_close` is set if the idle connection received an unsolicited response.
                if protocol is None or transport is None or protocol.should_close:
                    raise aiohttp.ServerDisconnectedError
                protocol.set_response_params(read_until_eof=True, read_bufsize=READ_BUFFER_BYTES)
                transport.write(request)
                response, stream = await protocol.read()
                while response.code < 200:  # an interim response
                    response, stream = await protocol.read()
                response_body = await stream.read()
            except BaseException:
                connection.close()  # otherwise the next request could receive this one's response
                raise
            connection.release()
        checksum = response.headers.get("x-amz-crc32")
        if checksum and checksum != str(zlib.crc32(response_body)):
            raise aiohttp.ClientPayloadError("the response does not match its checksum")
        return response.code, response_body

    async def aclose(self) -> None:
        await self._connector.close()
        await self._unpooled_connector.close()
