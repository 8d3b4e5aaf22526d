"""Builders of DynamoDB requests. Expressions contain only placeholders, never attribute names or values."""

from collections.abc import Sequence
from typing import Any

from common.store.dynamodb.codec import Json, encode_record, encode_value
from common.store.operations import Absent, ConditionCheck, Delete, Equal, Less, Operation, Put, Update
from common.store.scans import KeyPrefix, MapEntry, OneOf, Scan
from common.store.tables import Between, Key, Query, Record, Table, cache_per_record_type, get_stored_names

OPERATION_NAMES = {Put: "Put", Update: "Update", Delete: "Delete", ConditionCheck: "ConditionCheck"}


def encode_key(table: Table[Any], key: Key) -> Json:
    names = get_stored_names(table.record)
    return {names[field]: {"S": text} for field, text in zip(table.key, key, strict=True)}


def decode_key(table: Table[Any], encoded_key: Json) -> Key:
    names = get_stored_names(table.record)
    return tuple([encoded_key[names[field]]["S"] for field in table.key])


def build_query_request(query: Query[Any], table_name: str) -> Json:
    stored_names = get_stored_names(query.table.record)
    partition, *sort = (query.index or query.table).key
    condition, names, values = "#p = :p", {"#p": stored_names[partition]}, {":p": {"S": query.partition}}
    if isinstance(query.sort, Between):
        condition += " AND #s BETWEEN :low AND :high"
        values |= {":low": {"S": query.sort.low}, ":high": {"S": query.sort.high}}
    elif query.sort.text:
        condition += " AND begins_with(#s, :prefix)"
        values[":prefix"] = {"S": query.sort.text}
    if len(values) > 1:
        names["#s"] = stored_names[sort[0]]
    request: Json = {
        "TableName": table_name,
        "KeyConditionExpression": condition,
        "ExpressionAttributeNames": names,
        "ExpressionAttributeValues": values,
    }
    if query.index is None:
        request["ConsistentRead"] = True
    else:
        # Project only the record's fields. An index item also has its keys, and long paths are slow to parse.
        request["IndexName"] = query.index.name
        request["ProjectionExpression"], projected_names = _build_projection_expression(query.record)
        names |= projected_names
    if query.page_size:
        request["Limit"] = query.page_size
    return request


def build_batch_get_entry(table: Table[Any], keys: Sequence[Key]) -> Json:
    entry: Json = {"Keys": [encode_key(table, key) for key in keys], "ConsistentRead": not table.has_eventual_gets}
    if table.is_projection:
        entry["ProjectionExpression"], entry["ExpressionAttributeNames"] = _build_projection_expression(table.record)
    return entry


def build_scan_request(scan: Scan[Any], table_name: str) -> Json:
    stored_names = get_stored_names(scan.table.record)
    names: dict[str, str] = {}
    values: Json = {}

    def add_name(name: str) -> str:
        names[placeholder := f"#n{len(names)}"] = name
        return placeholder

    def add_value(text: str) -> str:
        values[placeholder := f":v{len(values)}"] = encode_value(text)
        return placeholder

    def format_membership(path: str, texts: Sequence[str]) -> str:
        return f"{path} IN ({', '.join(map(add_value, texts))})" if texts else f"attribute_exists({path})"

    terms = []
    for condition in scan.list_pushed_conditions():
        match condition:
            case KeyPrefix(text):
                terms.append(f"begins_with({add_name(stored_names[scan.table.key[0]])}, {add_value(text)})")
            case OneOf(field, texts):
                terms.append(format_membership(add_name(stored_names[field]), texts))
            case MapEntry(field, name, texts):
                terms.append(format_membership(f"{add_name(stored_names[field])}.{add_name(name)}", texts))
    request: Json = {"TableName": table_name, "ConsistentRead": True}
    if scan.segment_count > 1:
        request |= {"Segment": scan.segment, "TotalSegments": scan.segment_count}
    if terms:
        request["FilterExpression"] = " AND ".join(terms)
    if scan.table.is_projection:
        request["ProjectionExpression"], projected_names = _build_projection_expression(scan.table.record)
        names |= projected_names
    if names:
        request["ExpressionAttributeNames"] = names
    if values:
        request["ExpressionAttributeValues"] = values
    return request


@cache_per_record_type
def _build_projection_expression(record_type: type[Record]) -> tuple[str, dict[str, str]]:
    names = {f"#f{index}": name for index, name in enumerate(get_stored_names(record_type).values())}
    return ",".join(names), names


def build_write_request(operation: Operation, table_name: str) -> Json:
    table, stored_names = operation.table, get_stored_names(operation.table.record)
    request: Json = {"TableName": table_name}
    names: dict[str, str] = {}
    values: Json = {}
    if isinstance(operation, Put):
        request["Item"] = encode_record(operation.record)
    else:
        request["Key"] = encode_key(table, operation.key)
    if isinstance(operation, Update):
        clauses: dict[str, list[str]] = {}
        for index, (field, value) in enumerate(operation.changes.items()):
            names[f"#f{index}"] = stored_names[field]
            if value is None:
                clauses.setdefault("REMOVE", []).append(f"#f{index}")
            else:
                clauses.setdefault("SET", []).append(f"#f{index} = :f{index}")
                values[f":f{index}"] = encode_value(value)
        request["UpdateExpression"] = " ".join(f"{keyword} {', '.join(terms)}" for keyword, terms in clauses.items())
    match operation.condition:
        case Absent():
            request["ConditionExpression"], names["#c"] = "attribute_not_exists(#c)", stored_names[table.key[0]]
        case Equal(field, value) | Less(field, value):
            request["ConditionExpression"] = "#c = :c" if isinstance(operation.condition, Equal) else "#c < :c"
            names["#c"], values[":c"] = stored_names[field], encode_value(value)
    # DynamoDB rejects an empty ExpressionAttributeNames or ExpressionAttributeValues.
    if names:
        request["ExpressionAttributeNames"] = names
    if values:
        request["ExpressionAttributeValues"] = values
    return request


def build_create_table_request(table: Table[Any], table_name: str) -> Json:
    stored_names = get_stored_names(table.record)

    def build_key_schema(key: Key) -> list[Json]:
        return [
            {"AttributeName": stored_names[field], "KeyType": key_type}
            for field, key_type in zip(key, ("HASH", "RANGE"), strict=False)
        ]

    def build_index_projection(record_type: type[Record], key: Key) -> Json:
        names = [name for field, name in get_stored_names(record_type).items() if field not in (*table.key, *key)]
        return {"ProjectionType": "INCLUDE", "NonKeyAttributes": names} if names else {"ProjectionType": "KEYS_ONLY"}

    keys = sorted(
        {stored_names[field] for key in (table.key, *[index.key for index in table.indexes]) for field in key}
    )
    request: Json = {
        "TableName": table_name,
        "KeySchema": build_key_schema(table.key),
        "AttributeDefinitions": [{"AttributeName": name, "AttributeType": "S"} for name in keys],
        "BillingMode": "PAY_PER_REQUEST",
    }
    if table.deletion_protection:
        request["DeletionProtectionEnabled"] = True
    if table.indexes:
        request["GlobalSecondaryIndexes"] = [
            {
                "IndexName": index.name,
                "KeySchema": build_key_schema(index.key),
                "Projection": build_index_projection(index.record, index.key),
            }
            for index in table.indexes
        ]
    return request
