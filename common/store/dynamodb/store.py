"""The store interface on DynamoDB."""

from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import batched, chain, islice
from typing import Any

import aioboto3
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from botocore.exceptions import BotoCoreError, ClientError

from common.concurrency import BackgroundTasks, map_in_batches
from common.errors import FailedPrecondition
from common.metrics import CONSUMED_CAPACITY
from common.retry import Backoff
from common.store import limits
from common.store.base import Page, Store, TableKeys
from common.store.dynamodb import table_admin
from common.store.dynamodb.batch_get import BatchGetCodec
from common.store.dynamodb.batching import GetBatcher, GetResult
from common.store.dynamodb.codec import (
    UNTYPED_DECODER,
    Json,
    Response,
    ResponseDecoder,
    decode_response,
    encode_record,
    get_item_decoder,
)
from common.store.dynamodb.connections import CONNECT_TIMEOUT_SECONDS, RESPONSE_TIMEOUT_SECONDS, ConnectionPool
from common.store.dynamodb.endpoint import get_ca_bundle, resolve_endpoint
from common.store.dynamodb.errors import UNPROCESSED, TransientError
from common.store.dynamodb.requests import (
    OPERATION_NAMES,
    build_create_table_request,
    build_query_request,
    build_scan_request,
    build_write_request,
    encode_key,
)
from common.store.dynamodb.transport import Transport
from common.store.operations import Delete, Operation, Put, Update, is_replay_safe
from common.store.scans import Scan
from common.store.tables import Between, Key, Query, Record, Table

MAX_TABLE_REQUEST_RETRIES = 5
CLOSE_TIMEOUT_SECONDS = 2
READ_ACTIONS = {"BatchGetItem", "Query", "Scan", "TransactGetItems"}

_READ_UNITS, _WRITE_UNITS = CONSUMED_CAPACITY.labels("read"), CONSUMED_CAPACITY.labels("write")


@asynccontextmanager
async def open_dynamodb(prefix: str) -> AsyncGenerator[Store]:
    """Open the tables named `prefix`-*. The region, credentials, endpoint, proxy and CA bundle are the AWS SDK's."""
    botocore_session = get_session()
    config = AioConfig(
        connect_timeout=CONNECT_TIMEOUT_SECONDS,
        read_timeout=RESPONSE_TIMEOUT_SECONDS,
        retries={"mode": "standard", "max_attempts": MAX_TABLE_REQUEST_RETRIES},
    )
    async with AsyncExitStack() as stack:
        try:
            ca_bundle = get_ca_bundle(botocore_session)
            session = aioboto3.Session(botocore_session=botocore_session)
            client = await stack.enter_async_context(session.client("dynamodb", config=config))
            if (credentials := await session.get_credentials()) is None:
                raise FailedPrecondition(
                    "no AWS credentials were found: set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its key"
                )
            endpoint, region = await resolve_endpoint(client)
            pool = ConnectionPool(endpoint, ca_bundle)
        except (BotoCoreError, ClientError, ValueError) as error:
            raise FailedPrecondition(f"the AWS settings are incomplete: {error}") from error
        except OSError as error:
            raise FailedPrecondition(f"cannot read the CA bundle {ca_bundle}: {error}") from error
        stack.push_async_callback(pool.aclose)
        request_tasks = BackgroundTasks()
        stack.push_async_callback(request_tasks.drain, CLOSE_TIMEOUT_SECONDS)
        yield DynamoStore(prefix, Transport(pool, region, credentials), client, request_tasks)


class DynamoStore(Store):
    scan_segment_count = 8

    def __init__(self, prefix: str, transport: Transport, client: Any, request_tasks: BackgroundTasks) -> None:
        self._prefix = prefix
        self._transport = transport
        self._client = client
        self._request_tasks = request_tasks
        self._batchers: dict[tuple[object, ...], GetBatcher] = {}
        """By the name, record type and consistency of each table that the batcher reads."""

    async def get[R: Record](self, table: Table[R], key: Key) -> R | None:
        limits.validate_key(key)  # an invalid key would fail the other gets in its batch
        records: list[R | None] = await self._get_batch(self._get_batcher([table]), table, [(table.name, *key)])
        return records[0]

    async def get_many[R: Record](self, table: Table[R], keys: Sequence[Key]) -> list[R | None]:
        return await self._get_in_batches([(table, keys)])

    async def get_from_tables(self, reads: Sequence[TableKeys]) -> list[list[Any]]:
        records = iter(await self._get_in_batches(reads))
        return [list(islice(records, len(keys))) for _, keys in reads]

    async def transact_get(self, items: Sequence[tuple[Table[Any], Key]]) -> list[Any]:
        limits.validate_transaction(items)
        gets = [
            {"Get": {"TableName": self._get_table_name(table), "Key": encode_key(table, key)}} for table, key in items
        ]
        response = await self._send_request("TransactGetItems", {"TransactItems": gets}, items[0][0])
        item_responses: list[Any] = response.responses or []
        return [
            get_item_decoder(table.record).decode_item(item_response["Item"])
            if item_response and item_response.get("Item")
            else None
            for (table, _), item_response in zip(items, item_responses, strict=True)
        ]

    async def query_page[R: Record](self, query: Query[R], cursor: Any = None) -> Page[R]:
        if isinstance(query.sort, Between) and query.sort.low > query.sort.high:
            return Page([], None)  # DynamoDB rejects an inverted range
        request = build_query_request(query, self._get_table_name(query.table))
        return await self._read_page("Query", request, query.table, query.record, cursor)

    async def scan_page[R: Record](self, scan: Scan[R], cursor: Any = None) -> Page[R]:
        request = build_scan_request(scan, self._get_table_name(scan.table))
        return await self._read_page("Scan", request, scan.table, scan.table.record, cursor)

    async def put_many[R: Record](self, table: Table[R], records: Sequence[R]) -> None:
        async def put_batch(batch: Sequence[R]) -> None:
            await self._write_batch(table, [{"PutRequest": {"Item": encode_record(record)}} for record in batch])

        for record in records:
            limits.validate_key(table.get_key(record))
        await map_in_batches(put_batch, batched(records, limits.MAX_BATCH_WRITE_ITEMS, strict=False))

    async def delete_many(self, table: Table[Any], keys: Sequence[Key]) -> None:
        async def delete_batch(batch: Sequence[Key]) -> None:
            await self._write_batch(table, [{"DeleteRequest": {"Key": encode_key(table, key)}} for key in batch])

        await map_in_batches(delete_batch, batched(keys, limits.MAX_BATCH_WRITE_ITEMS, strict=False))

    async def write(self, operation: Put | Update | Delete) -> None:
        limits.validate_key(operation.key)
        request = build_write_request(operation, self._get_table_name(operation.table))
        action = f"{OPERATION_NAMES[type(operation)]}Item"
        await self._send_request(action, request, operation.table, hedge=is_replay_safe(operation))

    async def transact_write(self, operations: Sequence[Operation]) -> None:
        limits.validate_transaction([(operation.table, operation.key) for operation in operations])
        items = [
            {OPERATION_NAMES[type(operation)]: build_write_request(operation, self._get_table_name(operation.table))}
            for operation in operations
        ]
        request = {"TransactItems": items}
        # The transport adds an idempotency token, which makes a hedge safe.
        send = self._send_request("TransactWriteItems", request, operations[0].table, hedge=True)
        await self._request_tasks.run_shielded(send)

    async def create_table(self, table: Table[Any]) -> None:
        await table_admin.create_table(self._client, build_create_table_request(table, self._get_table_name(table)))

    async def drop_table(self, table: Table[Any]) -> None:
        await table_admin.drop_table(self._client, self._get_table_name(table))

    def _get_table_name(self, table: Table[Any]) -> str:
        return f"{self._prefix}-{table.name}"

    def _get_batcher(self, tables: Sequence[Table[Any]]) -> GetBatcher:
        batcher_key = tuple([(table.name, table.record, table.has_eventual_gets) for table in tables])
        if (batcher := self._batchers.get(batcher_key)) is None:
            codec = BatchGetCodec({self._get_table_name(table): table for table in tables})
            batcher = GetBatcher(partial(self._attempt_batch_get, codec, tables[0]), self._request_tasks)
            self._batchers[batcher_key] = batcher
        return batcher

    async def _get_in_batches(self, reads: Sequence[TableKeys]) -> list[Any]:
        """Return the record or None for each key of each of `reads`, in order."""
        for _, keys in reads:
            limits.validate_keys(keys)
        qualified_keys = [(table.name, *key) for table, keys in reads for key in keys]
        if not qualified_keys:
            return []
        get_batch = partial(self._get_batch, self._get_batcher([table for table, _ in reads]), reads[0][0])
        if len(qualified_keys) <= limits.MAX_BATCH_GET_KEYS:
            return await get_batch(qualified_keys)
        batches = await map_in_batches(get_batch, batched(qualified_keys, limits.MAX_BATCH_GET_KEYS, strict=False))
        return list(chain.from_iterable(batches))

    async def _get_batch(self, batcher: GetBatcher, table: Table[Any], qualified_keys: Sequence[Key]) -> list[Any]:
        """Read `qualified_keys` in a shared batch, and retry the unread ones alone. `table` is named in errors."""
        records: dict[Key, Any] = {}
        keys = qualified_keys
        attempt: Awaitable[GetResult] = batcher.enqueue_keys(keys)
        backoff = None
        while True:
            try:
                batch_records, unread_keys = await attempt
                cause = UNPROCESSED
            except TransientError as error:
                batch_records, unread_keys, cause = {}, keys, error.cause
            records = records | batch_records if records else batch_records
            if not unread_keys or not (retry_keys := [key for key in dict.fromkeys(keys) if key in unread_keys]):
                return list(map(records.get, qualified_keys))
            backoff = backoff or Backoff()
            if len(retry_keys) < len(keys):
                backoff.reset_deadline()
            await self._transport.wait_to_retry(backoff, cause, self._get_table_name(table))
            keys, attempt = retry_keys, batcher.fetch_records(retry_keys)

    async def _attempt_batch_get(self, codec: BatchGetCodec, table: Table[Any], qualified_keys: list[Key]) -> GetResult:
        request = codec.build_request(qualified_keys)
        response = await self._send_request("BatchGetItem", request, table, codec.response_decoder, retry=False)
        return codec.extract_result(response)

    async def _write_batch(self, table: Table[Any], writes: list[Json]) -> None:
        name, backoff = self._get_table_name(table), Backoff()
        while True:
            request = {"RequestItems": {name: writes}}
            response = await self._send_request("BatchWriteItem", request, table, hedge=table.has_final_batch_writes)
            if not (unprocessed_writes := response.unprocessed_items.get(name)):
                return
            if len(unprocessed_writes) < len(writes):
                backoff.reset_deadline()
            await self._transport.wait_to_retry(backoff, UNPROCESSED, name)
            writes = unprocessed_writes

    async def _read_page[R: Record](
        self, action: str, request: Json, table: Table[Any], record_type: type[R], cursor: Json | None
    ) -> Page[R]:
        if cursor is not None:
            request["ExclusiveStartKey"] = cursor
        decoder = get_item_decoder(record_type)
        response = await self._send_request(action, request, table, decoder.page_decoder)
        return Page(decoder.decode_items(response.items), response.last_evaluated_key or None)

    async def _send_request(
        self,
        action: str,
        request: Json,
        table: Table[Any],
        decoder: ResponseDecoder = UNTYPED_DECODER,
        *,
        retry: bool = True,
        hedge: bool = False,
    ) -> Response[Any, Any]:
        """`hedge` applies to writes. A read is always hedged."""
        is_read = action in READ_ACTIONS
        request["ReturnConsumedCapacity"] = "TOTAL"
        send = self._transport.send_request if retry else self._transport.attempt_request
        response = decode_response(
            decoder, await send(action, request, self._get_table_name(table), hedge=hedge or is_read)
        )
        consumed = response.consumed_capacity
        units = (
            sum(capacity.capacity_units for capacity in consumed)
            if isinstance(consumed, list)
            else consumed.capacity_units
        )
        (_READ_UNITS if is_read else _WRITE_UNITS).inc(units)
        return response
