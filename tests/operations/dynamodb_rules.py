"""DynamoDB's documented request constraints, many of which moto ignores, and the IAM permissions a request requires."""

import base64
import json
import re

import botocore.session
from botocore.validate import validate_parameters

SERVICE_MODEL = botocore.session.get_session().get_service_model("dynamodb")

MAX_PARTITION_KEY_BYTES = 2048
MAX_SORT_KEY_BYTES = 1024
MAX_ITEM_BYTES = 400 * 1024
MAX_EXPRESSION_BYTES = 4096
MAX_NUMBER_DIGITS = 38
MAX_TRANSACTION_BYTES = 4 << 20
MAX_ITEMS_PER_TRANSACTION = 100
MAX_KEYS_PER_BATCH_GET = 100
MAX_ITEMS_PER_BATCH_WRITE = 25
MAX_REQUEST_TOKEN_LENGTH = 36
MAX_PROJECTED_ATTRIBUTES = 20

IAM_ACTION_BY_TRANSACTION_OPERATION = {
    "Get": "GetItem",
    "Put": "PutItem",
    "Update": "UpdateItem",
    "Delete": "DeleteItem",
    "ConditionCheck": "ConditionCheckItem",
}
KEY_LIMITS_BY_TABLE = {
    "meta": {"Service": MAX_PARTITION_KEY_BYTES},
    "weather-catalog": {"Shelf": MAX_PARTITION_KEY_BYTES, "Name": MAX_SORT_KEY_BYTES},
    "weather": {"lat-lng": MAX_PARTITION_KEY_BYTES, "measure-year-mon": MAX_SORT_KEY_BYTES},
    "parts": {"ComponentId": MAX_SORT_KEY_BYTES},  # ComponentId is also the sort key of GSI1
    "ledger": {"Subject": MAX_PARTITION_KEY_BYTES, "EntryKey": MAX_SORT_KEY_BYTES},
}
INDEX_KEY_LIMITS = {"ParentId": MAX_PARTITION_KEY_BYTES, "GraphId": MAX_PARTITION_KEY_BYTES, "Path": MAX_SORT_KEY_BYTES}


def get_required_permissions(action, request):
    """Return (IAM action, resource) pairs. A transaction is authorized per item, and an index is its own resource."""
    if "TransactItems" in request:
        return {
            (IAM_ACTION_BY_TRANSACTION_OPERATION[operation], body["TableName"])
            for item in request["TransactItems"]
            for operation, body in item.items()
        }
    if "RequestItems" in request:
        return {(action, table_name) for table_name in request["RequestItems"]}
    return {(action, "/index/".join(filter(None, (request["TableName"], request.get("IndexName")))))}


def validate_request(action, request):
    validate_parameters(request, SERVICE_MODEL.operation_model(action).input_shape)
    match action:
        case "CreateTable":
            _validate_table_definition(request)
        case "TransactGetItems" | "TransactWriteItems":
            _validate_transaction(request)
        case "BatchGetItem":
            _validate_batch_get(request)
        case "BatchWriteItem":
            _validate_batch_write(request)
        case "Query":
            _validate_query(request)
        case _:
            _validate_operation(request)


def _validate_table_definition(request):
    assert re.fullmatch(r"[\w.-]{3,255}", request["TableName"], re.ASCII)
    indexes = request.get("GlobalSecondaryIndexes", [])
    key_names = {key["AttributeName"] for definition in (request, *indexes) for key in definition["KeySchema"]}
    assert key_names == {attribute["AttributeName"] for attribute in request["AttributeDefinitions"]}
    assert all(len(index["Projection"].get("NonKeyAttributes", ())) <= MAX_PROJECTED_ATTRIBUTES for index in indexes)


def _validate_transaction(request):
    bodies = [body for item in request["TransactItems"] for body in item.values()]
    _validate_keys([(body["TableName"], _validate_operation(body)) for body in bodies], MAX_ITEMS_PER_TRANSACTION)
    items = [body.get("Item") or body.get("ExpressionAttributeValues", {}) for body in bodies]
    assert sum(map(_get_item_size, items)) <= MAX_TRANSACTION_BYTES
    assert len(request.get("ClientRequestToken", "")) <= MAX_REQUEST_TOKEN_LENGTH


def _validate_batch_get(request):
    keys = [
        (table_name, _validate_item(table_name, key))
        for table_name, table_request in request["RequestItems"].items()
        for key in table_request["Keys"]
    ]
    _validate_keys(keys, MAX_KEYS_PER_BATCH_GET)


def _validate_batch_write(request):
    keys = [
        (table_name, _validate_item(table_name, *body.values()))
        for table_name, writes in request["RequestItems"].items()
        for write in writes
        for body in write.values()
    ]
    _validate_keys(keys, MAX_ITEMS_PER_BATCH_WRITE)


def _validate_query(request):
    _validate_operation(request)
    assert not (request.get("ConsistentRead") and "IndexName" in request)
    values = {name: value["S"].encode() for name, value in request["ExpressionAttributeValues"].items()}
    for name, value in values.items():
        assert 0 < len(value) <= (MAX_PARTITION_KEY_BYTES if name == ":p" else MAX_SORT_KEY_BYTES)
    assert values.get(":low", b"") <= values.get(":high", b"")


def _validate_operation(body):
    """Validate a single-table request or one transaction item. Return its serialized key, or None if it has none."""
    expressions = [expression for name, expression in body.items() if name.endswith("Expression")]
    assert all(0 < len(expression.encode()) <= MAX_EXPRESSION_BYTES for expression in expressions)
    names, values = body.get("ExpressionAttributeNames"), body.get("ExpressionAttributeValues")
    assert {} not in (names, values)
    assert set(re.findall(r"[#:]\w+", " ".join(expressions))) == {*(names or ()), *(values or ())}
    _get_item_size(values or {})  # called for its assertions on attribute names and numbers
    for name, value in re.findall(r"(#\w+)(?: = (:\w+))?", body.get("UpdateExpression", "")):
        assert names[name] not in _get_key_limits(body["TableName"])
        if value and names[name] in INDEX_KEY_LIMITS:
            assert 0 < len(values[value]["S"].encode()) <= INDEX_KEY_LIMITS[names[name]]
    item = body.get("Item") or body.get("Key")
    return item and _validate_item(body["TableName"], item)


def _validate_item(table_name, item):
    """Validate the size of `item` and of its key attributes. Return its serialized key."""
    assert _get_item_size(item) <= MAX_ITEM_BYTES
    key_limits = _get_key_limits(table_name)
    index_key_limits = {name: INDEX_KEY_LIMITS[name] for name in INDEX_KEY_LIMITS.keys() & item}
    for name, max_bytes in (key_limits | index_key_limits).items():
        assert 0 < len(item[name]["S"].encode()) <= max_bytes
    return json.dumps([item[name] for name in key_limits])


def _validate_keys(keys, max_count):
    assert 0 < len(keys) == len(set(keys)) <= max_count


def _get_key_limits(table_name):
    """Return the maximum bytes of each key attribute of the table named `PREFIX-NAME` or `PREFIX-weather.DATASET`."""
    return KEY_LIMITS_BY_TABLE[table_name.partition("-")[2].partition(".")[0]]


def _get_item_size(item):
    assert "" not in item
    return sum(len(name.encode()) + _get_value_size(value) for name, value in item.items())


def _get_value_size(value):
    match next(iter(value.items())):
        case "S", text:
            return len(text.encode())
        case "B", encoded:
            return len(base64.b64decode(encoded))
        case "N", digits:
            assert len(digits.lstrip("-")) <= MAX_NUMBER_DIGITS
            return len(digits) // 2 + 2
        case "M", entries:
            return 3 + len(entries) + _get_item_size(entries)
        case "L", elements:
            return 3 + len(elements) + sum(map(_get_value_size, elements))
    return 1
