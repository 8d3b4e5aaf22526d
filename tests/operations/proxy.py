"""A loopback proxy for moto that records requests and injects faults."""

import contextlib
import http.client
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

THROTTLING_RESPONSE = json.dumps(
    {"__type": "com.amazonaws.dynamodb.v20120810#ProvisionedThroughputExceededException"}
).encode()


class FaultProxy:
    def __init__(self, upstream_url):
        self.requests = []  # (action, decoded request body)
        self.request_blocked = threading.Event()
        self._upstream_address = upstream_url.removeprefix("http://")
        self.scripted_faults = defaultdict(list)  # action -> "throttle" or "stall" for each of its next requests
        self._closed = threading.Event()
        self._is_throttling = False
        self._blocked_action = None
        self._unblocked = threading.Event()
        self._unblocked.set()
        self._port = 0
        self._start_server()
        self.url = f"http://127.0.0.1:{self._port}"

    @contextlib.contextmanager
    def stop_listening(self):
        """Close the listening socket, and reopen it on the same port when the context exits."""
        self.close()
        try:
            yield
        finally:
            self._start_server()

    @contextlib.contextmanager
    def throttle_requests(self):
        """Respond to every request with THROTTLING_RESPONSE until the context exits."""
        self._is_throttling = True
        try:
            yield
        finally:
            self._is_throttling = False

    @contextlib.contextmanager
    def block_requests(self, action=None):
        """Block requests for `action`, or all requests if it is None, until the context exits."""
        self._blocked_action = action
        self._unblocked.clear()
        try:
            yield
        finally:
            self._unblocked.set()

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _handle_request(self, headers, body):
        action = headers["x-amz-target"].partition(".")[2]
        self.requests.append((action, json.loads(body)))
        fault = self.scripted_faults[action].pop() if self.scripted_faults[action] else None
        if fault == "stall":
            self._closed.wait()
            raise ConnectionAbortedError
        if self._is_throttling or fault == "throttle":
            return 400, THROTTLING_RESPONSE
        if self._blocked_action in (None, action) and not self._unblocked.is_set():
            self.request_blocked.set()
            self._unblocked.wait()
        with contextlib.closing(http.client.HTTPConnection(self._upstream_address)) as upstream:
            upstream.request("POST", "/", body, dict(headers))
            response = upstream.getresponse()
            return response.status, response.read()

    def _start_server(self):
        handle_request = self._handle_request

        class RequestHandler(BaseHTTPRequestHandler):
            def do_POST(self):
                request_body = self.rfile.read(int(self.headers["content-length"]))
                status, response_body = handle_request(self.headers, request_body)
                self.send_response_only(status)
                self.send_header("content-length", len(response_body))
                self.end_headers()
                self.wfile.write(response_body)

        class ProxyServer(ThreadingHTTPServer):
            request_queue_size = 512

            def handle_error(self, *_):
                """Suppress the traceback: clients are expected to time out and disconnect."""

        self._server = ProxyServer(("127.0.0.1", self._port), RequestHandler)
        self._port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
