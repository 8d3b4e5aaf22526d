"""Signs a request, sends it, and retries transient errors.

The SDK's own request pipeline costs more CPU than an entire gRPC call, so data requests bypass it.
"""

import uuid
from functools import cache, partial
from typing import Any

import msgspec
from botocore.exceptions import BotoCoreError, ClientError

from common.errors import Unavailable
from common.metrics import STORE_REQUESTS, STORE_RETRIES
from common.retry import Backoff
from common.store.dynamodb.codec import Json
from common.store.dynamodb.connections import TRANSPORT_ERRORS, ConnectionPool
from common.store.dynamodb.errors import THROTTLING_CAUSES, TransientError, raise_response_error
from common.store.dynamodb.hedging import HedgedRequest, get_hedge_delay
from common.store.dynamodb.signing import build_signed_headers
from common.timers import TimerSet

MAX_HEDGE_DELAY_SECONDS = 1.0
MAX_TRANSACTION_HEDGE_DELAY_SECONDS = 4.0

_get_request_counter = cache(STORE_REQUESTS.labels)


class Transport:
    def __init__(self, pool: ConnectionPool, region: str, credentials: Any) -> None:
        self._pool = pool
        self._region = region
        self._credentials = credentials
        self._timers = TimerSet()

    async def send_request(self, action: str, request: Json, table_name: str, *, hedge: bool) -> bytes:
        """Return the body of a successful response. Set `hedge` only if a late copy of `request` is harmless.

        A transaction keeps its idempotency token while its outcome is unknown. After a cancellation it gets a new one,
        because AWS documents the reuse of a token only after success.
        """
        backoff = Backoff()
        while True:
            if action == "TransactWriteItems":
                request.setdefault("ClientRequestToken", str(uuid.uuid4()))
            try:
                return await self.attempt_request(action, request, table_name, hedge=hedge)
            except TransientError as error:
                if error.is_cancellation:
                    request.pop("ClientRequestToken", None)
                await self.wait_to_retry(backoff, error.cause, table_name)

    async def attempt_request(self, action: str, request: Json, table_name: str, *, hedge: bool) -> bytes:
        """Like `send_request`, but raise TransientError instead of retrying."""
        post = partial(self._sign_and_post, action, msgspec.json.encode(request), table_name)
        if not hedge:
            return await post(False)
        is_transaction = action == "TransactWriteItems"
        max_delay_seconds = MAX_TRANSACTION_HEDGE_DELAY_SECONDS if is_transaction else MAX_HEDGE_DELAY_SECONDS
        return await HedgedRequest(post, self._timers, get_hedge_delay(max_delay_seconds)).get_response()

    async def wait_to_retry(self, backoff: Backoff, cause: str, table_name: str) -> None:
        """Sleep before the next attempt, or raise Unavailable if `backoff` has timed out."""
        if cause in THROTTLING_CAUSES:
            message = f"DynamoDB is throttling {table_name} ({cause})"
            await backoff.wait(message, reason="STORE_THROTTLED", is_throttling=True)
        elif cause == "RequestExpired":
            await backoff.wait(f"DynamoDB rejected the request's timestamp ({cause}): check the server's clock")
        else:
            await backoff.wait(f"DynamoDB at {self._pool.url.origin()} is not responding ({cause})")
        STORE_RETRIES.labels(cause).inc()

    async def _sign_and_post(self, action: str, body: bytes, table_name: str, is_hedge: bool) -> bytes:
        _get_request_counter(action).inc()
        if is_hedge:
            STORE_RETRIES.labels("stalled").inc()
        try:
            credentials = await self._credentials.get_frozen_credentials()
            headers = build_signed_headers(self._pool.url, self._region, credentials, action, body)
            status, response_body = await self._pool.post_request(headers, body, new_connection=is_hedge)
        except TRANSPORT_ERRORS as error:
            raise TransientError(type(error).__name__) from error
        except (BotoCoreError, ClientError) as error:
            raise Unavailable(f"cannot renew the AWS credentials ({type(error).__name__})") from error
        if status != 200:
            raise_response_error(action, status, response_body, table_name)
        return response_body
