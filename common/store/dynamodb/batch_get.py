"""BatchGetItem on a fixed list of tables. A qualified key is the name of a table, followed by a key of that table."""

from collections.abc import Mapping
from typing import Any

import msgspec

from common.store.dynamodb.batching import GetResult
from common.store.dynamodb.codec import Json, Response, create_response_decoder, get_item_decoder
from common.store.dynamodb.requests import build_batch_get_entry, decode_key
from common.store.tables import Key, Table


class BatchGetCodec:
    def __init__(self, tables_by_dynamodb_name: Mapping[str, Table[Any]]) -> None:
        self._tables = tables_by_dynamodb_name
        self._item_decoders = [get_item_decoder(table.record) for table in self._tables.values()]
        # One field for each table, so that a single pass parses every item into its table's type.
        fields: list[Any] = [
            (f"table_{index}", list[decoder.item_type], msgspec.field(name=name, default=[]))  # type: ignore[name-defined]
            for index, (name, decoder) in enumerate(zip(self._tables, self._item_decoders, strict=True))
        ]
        self.response_decoder = create_response_decoder(Any, msgspec.defstruct("ItemsByTable", fields))

    def build_request(self, qualified_keys: list[Key]) -> Json:
        entries = {
            name: build_batch_get_entry(table, keys)
            for name, table in self._tables.items()
            if (keys := [key[1:] for key in qualified_keys if key[0] == table.name])
        }
        return {"RequestItems": entries}

    def extract_result(self, response: Response[Any, Any]) -> GetResult:
        records, unread_keys = {}, set[Key]()
        item_lists = msgspec.structs.astuple(response.responses) if response.responses else ()
        for table, decoder, items in zip(self._tables.values(), self._item_decoders, item_lists, strict=False):
            for record in decoder.decode_items(items):
                records[table.name, *table.get_key(record)] = record
        for name, entry in response.unprocessed_keys.items():
            table = self._tables[name]
            unread_keys.update((table.name, *decode_key(table, key)) for key in entry.get("Keys", ()))
        return records, unread_keys
