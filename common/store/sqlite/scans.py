"""Filtered scans, which read one range of rowids per page."""

import re
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import apsw
import msgspec

from common.store.base import Page
from common.store.scans import KeyPrefix, MapEntry, OneOf, Scan, ValuePredicate
from common.store.sqlite.tables import decode_items, decode_records, fetch_items, quote_identifier
from common.store.tables import Record, get_stored_names

ROWIDS_PER_FILTERED_PAGE = 400  # bounds the rows examined, so a selective scan does not block the event loop
_UNSUPPORTED_NAME_CHARACTER = re.compile(r'["\\\x00-\x1f]')  # msgspec rejects these in the name of a field


def scan_rowid_range[R: Record](scan: Scan[R], first_rowid: int, connection: apsw.Connection) -> Page[R]:
    table_name, stop_rowid = quote_identifier(scan.table.name), first_rowid + ROWIDS_PER_FILTERED_PAGE
    terms, bindings = _build_scan_terms(scan)
    sql = f"SELECT item FROM {table_name} WHERE {' AND '.join(['rowid >= ? AND rowid < ?', *terms])}"
    items = fetch_items(connection.execute(sql, (first_rowid, stop_rowid, *bindings)))
    for predicate in scan.predicates:
        items = _filter_items(items, get_stored_names(scan.table.record)[predicate.field], predicate)
    next_rowid = connection.execute(f"SELECT min(rowid) FROM {table_name} WHERE rowid >= ?", (stop_rowid,)).get
    return Page(decode_records(scan.table.record, items), next_rowid)


def _filter_items(items: list[bytes], stored_name: str, predicate: ValuePredicate) -> list[bytes]:
    if _UNSUPPORTED_NAME_CHARACTER.search(predicate.name):
        return items
    stored_path = (stored_name, predicate.name) if predicate.name else (stored_name,)
    rows = decode_items(_get_value_decoder(stored_path), items)
    evaluate, values = predicate.evaluate, map(attrgetter(".".join(["value"] * len(stored_path))), rows)
    return [
        item for item, value in zip(items, values, strict=True) if value is not None and evaluate(value) is not False
    ]


@lru_cache(maxsize=256)
def _get_value_decoder(stored_path: tuple[str, ...]) -> msgspec.msgpack.Decoder[Any]:
    """Return a decoder that skips all but one string. For each name in `stored_path`, it nests a field `value`."""
    value_type: Any = str | None
    default = None
    for name in reversed(stored_path):
        value_type = msgspec.defstruct(
            "Value", [("value", value_type, default)], bases=(Record,), rename={"value": name}
        )
        default = value_type()
    return msgspec.msgpack.Decoder(value_type)


def _build_scan_terms(scan: Scan[Any]) -> tuple[list[str], list[Any]]:
    """Return SQL terms and their bindings. A field is matched by searching the item for its MessagePack encoding."""
    terms, bindings = [], list[Any]()

    def require_any_pair(name: str, values: Sequence[str]) -> None:
        encode = msgspec.msgpack.encode
        substrings = [encode(name) + encode(value) for value in values] or [encode(name)]
        terms.append(f"({' OR '.join(['instr(item, ?)'] * len(substrings))})")
        bindings.extend(substrings)

    if scan.segment_count > 1:
        terms.append("rowid % ? = ?")
        bindings += scan.segment_count, scan.segment
    for condition in scan.list_pushed_conditions():
        match condition:
            case KeyPrefix(text):
                terms.append(f"instr(CAST({quote_identifier(scan.table.key[0])} AS BLOB), ?) = 1")
                bindings.append(text.encode())
            case OneOf(field, values):
                require_any_pair(get_stored_names(scan.table.record)[field], values)
            case MapEntry(_, name, values):
                require_any_pair(name, values)
    return terms, bindings
