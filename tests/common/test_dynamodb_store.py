"""The DynamoDB backend against a mock endpoint, for behaviour that the real service has and emulators lack."""

import asyncio
from dataclasses import replace

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials
from yarl import URL

from common import retry
from common.errors import DataLoss, FailedPrecondition, TracegridError, Unavailable
from common.store import ConditionFailed, MissingTable, Put, Table
from common.store.dynamodb.errors import RequestRejected
from common.store.dynamodb.signing import build_signed_headers
from tests.common.mock_dynamodb import (
    NOTES,
    PUT,
    TABLE_NAME,
    Exchange,
    Note,
    make_get_response,
    make_key,
    respond_to_all,
)


async def test_unprocessed_keys_are_retried(store, exchanges):
    call = asyncio.create_task(store.get_many(NOTES, [(id, "1") for id in "abcda"]))
    first = await exchanges.get()
    assert first.ids == list("abcd"), "DynamoDB rejects duplicate keys"
    first.send_response(
        make_get_response("c")
        | {"UnprocessedKeys": {TABLE_NAME: {"Keys": [make_key("a"), make_key("d")], "ConsistentRead": True}}}
    )
    second = await exchanges.get()
    assert second.ids == ["a", "d"]
    assert second.request["RequestItems"][TABLE_NAME]["ConsistentRead"]
    second.send_response(make_get_response("d", "a") | {"UnprocessedKeys": {}})
    assert await call == [Note("a"), None, Note("c"), Note("d"), Note("a")]


async def test_tables_share_a_batch_get(store, exchanges):
    drafts = Table("drafts", Note, NOTES.key)
    drafts_name = TABLE_NAME.replace(NOTES.name, drafts.name)
    call = asyncio.create_task(store.get_from_tables([(NOTES, [("a", "1"), ("b", "1")]), (drafts, [("b", "1")])]))
    first = await exchanges.get()
    assert list(first.request["RequestItems"]) == [TABLE_NAME, drafts_name]
    first.send_response(make_get_response("a") | {"UnprocessedKeys": {drafts_name: {"Keys": [make_key("b")]}}})
    second = await exchanges.get()
    assert second.request["RequestItems"] == {drafts_name: {"Keys": [make_key("b")], "ConsistentRead": True}}
    second.send_response({"Responses": {drafts_name: make_get_response("b")["Responses"][TABLE_NAME]}})
    assert await call == [[Note("a"), None], [Note("b")]]


async def test_eventual_gets_have_their_own_batch(store, exchanges):
    consistency_by_id = {}

    def record_consistency(exchange):
        consistency_by_id[tuple(exchange.ids)] = exchange.request["RequestItems"][TABLE_NAME]["ConsistentRead"]
        exchange.send_response()

    gets = asyncio.gather(store.get(NOTES, ("a", "1")), store.get(replace(NOTES, has_eventual_gets=True), ("b", "1")))
    await respond_to_all(exchanges, record_consistency, gets)
    assert consistency_by_id == {("a",): True, ("b",): False}


async def test_unprocessed_puts_are_retried(store, exchanges):
    batch_sizes, processed_ids = [], []

    def process_ten_writes(exchange):
        writes = exchange.request["RequestItems"][TABLE_NAME]
        batch_sizes.append(len(writes))
        processed_ids.extend(write["PutRequest"]["Item"]["id"]["S"] for write in writes[:10])
        exchange.send_response({"UnprocessedItems": {TABLE_NAME: writes[10:]} if writes[10:] else {}})

    await respond_to_all(
        exchanges, process_ten_writes, store.put_many(NOTES, [Note(f"{index:02}") for index in range(60)])
    )
    assert sorted(processed_ids) == [f"{index:02}" for index in range(60)]
    assert max(batch_sizes) == 25


async def test_unprocessed_items_time_out(store, exchanges, monkeypatch):
    monkeypatch.setattr(retry, "DEFAULT_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(Unavailable, match="throttling test-notes"):
        await respond_to_all(
            exchanges,
            lambda exchange: exchange.send_response({"UnprocessedItems": exchange.request["RequestItems"]}),
            store.delete_many(NOTES, [("a", "1")]),
        )


TRANSIENT_ERRORS = {
    "first attempt in progress": lambda exchange: exchange.send_error("TransactionInProgressException"),
    "a throttled table": lambda exchange: exchange.send_error("ProvisionedThroughputExceededException"),
    "a throttled account": lambda exchange: exchange.send_error("RequestLimitExceeded"),
    "throttling": lambda exchange: exchange.send_error("ThrottlingException"),
    "a limit": lambda exchange: exchange.send_error("LimitExceededException"),
    "an expired request": lambda exchange: exchange.send_error("RequestExpired"),
    "an internal error": lambda exchange: exchange.send_error("InternalServerError", 500),
    "a gateway error page": lambda exchange: exchange.send_response(b"<html>", 503),
    "a request timed out": lambda exchange: exchange.send_response(b"", 408),
    "a lost response": Exchange.close_connection,
    "a bad checksum": lambda exchange: exchange.send_response(checksum=1),
}


@pytest.mark.parametrize("error_name", TRANSIENT_ERRORS)
async def test_transaction_retry_reuses_token(store, exchanges, error_name):
    call = asyncio.create_task(store.transact_write([PUT, Put(NOTES, Note("b"))]))
    TRANSIENT_ERRORS[error_name](first := await exchanges.get())
    (second := await exchanges.get()).send_response()
    await call
    assert second.request == first.request
    assert 0 < len(first.request["ClientRequestToken"]) <= 36

    call = asyncio.create_task(store.transact_write([PUT, Put(NOTES, Note("b"))]))
    (third := await exchanges.get()).send_response()
    await call
    assert third.request["ClientRequestToken"] != first.request["ClientRequestToken"]


@pytest.mark.parametrize("reason", ["TransactionConflict", "ThrottlingError", "ProvisionedThroughputExceeded"])
async def test_cancelled_transaction_gets_new_token(store, exchanges, reason):
    call = asyncio.create_task(store.transact_write([PUT, Put(NOTES, Note("b"))]))
    (first := await exchanges.get()).cancel_transaction("None", reason)
    (second := await exchanges.get()).send_response()
    await call
    assert second.request.pop("ClientRequestToken") != first.request.pop("ClientRequestToken")
    assert second.request == first.request


@pytest.mark.parametrize(
    ("respond", "error"),
    [
        (lambda exchange: exchange.cancel_transaction("None", "ConditionalCheckFailed"), ConditionFailed),
        (
            lambda exchange: exchange.cancel_transaction("TransactionConflict", "ConditionalCheckFailed"),
            ConditionFailed,
        ),
        (lambda exchange: exchange.cancel_transaction("TransactionConflict", "ValidationError"), RequestRejected),
        (lambda exchange: exchange.send_error("ValidationException"), RequestRejected),
        (lambda exchange: exchange.send_error("ResourceNotFoundException"), MissingTable),
        (lambda exchange: exchange.send_error("AccessDeniedException"), FailedPrecondition),
        (lambda exchange: exchange.send_response(b"<html>", 404), TracegridError),
    ],
)
async def test_permanent_error_is_not_retried(store, exchanges, respond, error):
    call = asyncio.create_task(store.transact_write([PUT, Put(NOTES, Note("b"))]))
    respond(await exchanges.get())
    with pytest.raises(error):
        await call


async def test_persistent_throttling_times_out(store, exchanges, monkeypatch):
    monkeypatch.setattr(retry, "DEFAULT_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(Unavailable, match="ProvisionedThroughputExceededException"):
        await respond_to_all(exchanges, TRANSIENT_ERRORS["a throttled table"], store.get(NOTES, ("a", "1")))


async def test_transact_get_retries_conflict(store, exchanges):
    call = asyncio.create_task(store.transact_get([(NOTES, (id, "1")) for id in "abc"]))
    (await exchanges.get()).cancel_transaction("None", "TransactionConflict", "None")
    (await exchanges.get()).send_response({"Responses": [{}, {"Item": make_key("b")}, None]})
    assert await call == [None, Note("b"), None]


@pytest.mark.parametrize("source", [NOTES.query("a"), NOTES], ids=["query", "scan"])
async def test_pagination_continues_after_empty_page(store, exchanges, source):
    store.scan_segment_count = 1

    async def read_notes():
        return [note async for page in store.iter_pages(source) for note in page]

    call = asyncio.create_task(read_notes())
    (await exchanges.get()).send_response({"Items": [], "LastEvaluatedKey": make_key("a")})
    (second := await exchanges.get()).send_response({"Items": [make_key("b")], "LastEvaluatedKey": make_key("b")})
    (third := await exchanges.get()).send_response({"Items": []})
    assert await call == [Note("b")]
    assert [exchange.request["ExclusiveStartKey"] for exchange in (second, third)] == [make_key("a"), make_key("b")]


async def test_scan_requests_segments_concurrently(store, exchanges):
    async def read_notes():
        return [note async for page in store.iter_pages(NOTES) for note in page]

    call = asyncio.create_task(read_notes())
    pending = [await exchanges.get() for _ in range(store.scan_segment_count)]
    for exchange in pending:
        assert exchange.request["ConsistentRead"]
        exchange.send_response({"Items": [make_key(str(exchange.request["Segment"]))]})
    assert await call == [Note(str(segment)) for segment in range(pending[0].request["TotalSegments"])]


async def test_checksum_mismatch_is_retried(store, exchanges):
    call = asyncio.create_task(store.get(NOTES, ("a", "1")))
    (await exchanges.get()).send_response(make_get_response("a", text="corrupt"), checksum=1)
    (await exchanges.get()).send_response(make_get_response("a", text="correct"))
    assert (await call).text == "correct"


async def test_wrong_attribute_type_is_data_loss(store, exchanges):
    call = asyncio.create_task(store.get(NOTES, ("a", "1")))
    (await exchanges.get()).send_response({"Responses": {TABLE_NAME: [make_key("a") | {"text": {"N": "1"}}]}})
    with pytest.raises(DataLoss):
        await call


async def test_concurrent_gets_are_batched(store, exchanges):
    batch_sizes = []

    def return_all_items(exchange):
        batch_sizes.append(len(exchange.ids))
        exchange.send_response(make_get_response(*exchange.ids))

    ids = [str(index) for index in range(130)]
    notes = await respond_to_all(
        exchanges, return_all_items, asyncio.gather(*(store.get(NOTES, (id, "1")) for id in ids))
    )
    assert [note.id for note in notes] == ids
    assert sorted(batch_sizes) == [30, 100]


async def test_get_does_not_reuse_request_in_flight(store, exchanges):
    first_get = asyncio.create_task(store.get(NOTES, ("a", "1")))
    first = await exchanges.get()
    second_get = asyncio.create_task(store.get(NOTES, ("a", "1")))
    second = await exchanges.get()
    first.send_response(make_get_response("a", text="before a write"))
    assert (await first_get).text == "before a write"
    second.send_response(make_get_response("a", text="after it"))
    assert (await second_get).text == "after it"


async def test_cancelled_get_does_not_affect_batch(store, exchanges):
    cancelled_get, other_get = (asyncio.create_task(store.get(NOTES, (id, "1"))) for id in "ab")
    batch_exchange = await exchanges.get()
    assert batch_exchange.ids == ["a", "b"]
    cancelled_get.cancel()
    await asyncio.wait([cancelled_get])
    batch_exchange.send_response(make_get_response("a", "b"))
    assert await other_get == Note("b")


async def test_transaction_continues_after_cancellation(store, exchanges):
    call = asyncio.create_task(store.transact_write([PUT]))
    first = await exchanges.get()
    call.cancel()
    await asyncio.wait([call])
    first.close_connection()
    (second := await exchanges.get()).send_response()
    assert second.request == first.request


async def test_create_table_enables_point_in_time_recovery(store, exchanges):
    call = asyncio.create_task(store.create_table(NOTES))
    (create := await exchanges.get()).send_response()
    while (exchange := await exchanges.get()).action == "DescribeTable":
        exchange.send_response({"Table": {"TableStatus": "ACTIVE", "KeySchema": create.request["KeySchema"]}})
    exchange.send_error("ContinuousBackupsUnavailableException")
    (retried_exchange := await exchanges.get()).send_response()
    await call
    assert retried_exchange.action == "UpdateContinuousBackups"
    assert retried_exchange.request["PointInTimeRecoverySpecification"] == {"PointInTimeRecoveryEnabled": True}


@pytest.mark.parametrize("token", [None, "IQoJb3JpZ2luX2VjE/+session=="])
@pytest.mark.parametrize(
    "endpoint",
    [
        "https://dynamodb.eu-west-1.amazonaws.com",
        "https://dynamodb.eu-west-1.amazonaws.com:443/",
        "http://127.0.0.1:8000",
        "http://[::1]:8000/behind/a-gateway",
    ],
)
def test_signature_matches_botocore(endpoint, token):
    """No request is sent."""
    credentials, body = ReadOnlyCredentials("AKIDEXAMPLE", "a/secret+key", token), '{"TableName":"é"}'.encode()
    headers = {"content-type": "application/x-amz-json-1.0", "x-amz-target": "DynamoDB_20120810.Query"}

    for _ in range(10):  # retry until both timestamps fall in the same second
        botocore_request = AWSRequest("POST", endpoint, headers, body)
        SigV4Auth(credentials, "dynamodb", "eu-west-1").add_auth(botocore_request)
        header_lines = build_signed_headers(URL(endpoint), "eu-west-1", credentials, "Query", body).splitlines()
        actual_headers = dict(line.split(": ", 1) for line in header_lines)
        if actual_headers["x-amz-date"] == botocore_request.headers["x-amz-date"]:
            break
    assert actual_headers["authorization"] == botocore_request.headers["authorization"]
    assert actual_headers.get("x-amz-security-token") == token
