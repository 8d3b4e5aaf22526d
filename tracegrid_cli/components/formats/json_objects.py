"""Reads JSON Lines and JSON documents. Each object is a component, and its keys are the columns."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec

from common.errors import InvalidArgument
from tracegrid.components.v1.components_pb2 import Row
from tracegrid_cli.components.formats.cells import AmbiguousCell, resembles_altered_id
from tracegrid_cli.components.formats.columns import ColumnMapping, map_columns
from tracegrid_cli.components.formats.headings import ATTRIBUTE_PREFIX, classify_heading, is_certain, normalize_name
from tracegrid_cli.components.formats.options import NO_COLUMN, ReadOptions
from tracegrid_cli.components.formats.profile import TableProfile
from tracegrid_cli.components.formats.rows import RowParser
from tracegrid_cli.components.formats.table import PartsList

MAX_DISTINCT_KEYS = 1000
MAX_NESTING_DEPTH = 64
ATTRIBUTES_KEY = "attributes"

# Values are not decoded, so that the number 1e3 becomes the id "1e3".
type RawObject = dict[str, msgspec.Raw]

# The first byte of a JSON value identifies its type.
_OBJECT, _ARRAY, _STRING, _NULL = b"{", b"[", b'"', b"n"

_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_string = msgspec.json.Decoder(str).decode
_decode_raw = msgspec.json.Decoder(msgspec.Raw).decode


class _Node(NamedTuple):
    """An object without its children. `depth` counts the components that it is nested in."""

    row_number: int
    depth: int
    fields: RawObject


def is_json_object(text: str) -> bool:
    try:
        _decode_object(text)
    except msgspec.DecodeError, RecursionError:
        return False
    return True


def read_json_lines(iter_text_lines: Callable[[], Iterable[str]], options: ReadOptions) -> PartsList:
    """Each call of `iter_text_lines` restarts at line 1. A nested object has the row number of its line."""

    def iter_nodes(children_keys: dict[str, None]) -> Iterator[_Node]:
        for row_number, text_line in enumerate(iter_text_lines(), 1):
            if not text_line.isspace():
                try:
                    yield from _Unnester(options, children_keys).iter_nodes(row_number, _decode_object(text_line))
                except (msgspec.DecodeError, RecursionError) as error:
                    raise InvalidArgument(f"row {row_number} is not a complete JSON object ({error})") from None

    return _read_nodes(iter_nodes, options)


def read_json_document(text: str, options: ReadOptions) -> PartsList:
    """Read an object or an array of objects. A row number is the object's 1-based index in the document."""

    def iter_nodes(children_keys: dict[str, None]) -> Iterator[_Node]:
        unnester = _Unnester(options, children_keys)
        nodes = (node for fields in _iter_objects(document) for node in unnester.iter_nodes(0, fields))
        try:
            for row_number, node in enumerate(nodes, 1):
                yield _Node(row_number, node.depth, node.fields)
        except msgspec.DecodeError as error:
            raise InvalidArgument(f"is not a JSON object or an array of objects ({error})") from None

    try:
        document = _decode_raw(text.encode())
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgument(f"is not valid JSON ({error})") from None
    return _read_nodes(iter_nodes, options)


class _Unnester:
    """Traverses nested components depth first, and adds the keys that contain children to `children_keys`."""

    def __init__(self, options: ReadOptions, children_keys: dict[str, None]) -> None:
        self._children_keys = children_keys
        self._id_names = {normalize_name(name) for name in options.columns.get("id", ())}
        self._selected_names = {normalize_name(name) for name in options.columns.get("children", ())}

    def iter_nodes(self, row_number: int, fields: RawObject, depth: int = 0, nesting: int = 0) -> Iterator[_Node]:
        """`nesting` is `depth` plus the number of envelopes, such as {"data": [...]}, which are not components."""
        if nesting >= MAX_NESTING_DEPTH:
            raise InvalidArgument(f"objects are nested more than {MAX_NESTING_DEPTH} levels deep")
        nested_keys = [key for key, value in fields.items() if key != ATTRIBUTES_KEY and _contains_objects(value)]
        if nested_keys and not self._has_id(fields) and len(content_keys := _prefer_arrays(fields, nested_keys)) == 1:
            children, child_depth = [fields[content_keys[0]]], depth
        else:
            children_keys = [key for key in fields if self._is_children_key(key, fields[key], key in nested_keys)]
            self._children_keys |= dict.fromkeys(children_keys)
            children, child_depth = [fields.pop(key) for key in children_keys], depth + 1
            yield _Node(row_number, depth, fields)
        for value in children:
            for child in _iter_objects(value):
                yield from self.iter_nodes(row_number, child, child_depth, nesting + 1)

    def _has_id(self, fields: RawObject) -> bool:
        scalar_keys = (key for key, value in fields.items() if not _has_type(value, _ARRAY + _OBJECT))
        return any(is_certain(key, "id") or normalize_name(key) in self._id_names for key in scalar_keys)

    def _is_children_key(self, key: str, value: msgspec.Raw, contains_objects: bool) -> bool:
        if not _has_type(value, _ARRAY + _OBJECT):
            return False
        if self._selected_names:
            return normalize_name(key) in self._selected_names - {NO_COLUMN}
        role = classify_heading(key).role
        if role == "children" and (contains_objects or not _decode_array(value)):
            return True
        may_be_component = contains_objects and role in ("", "id", "container") and key != ATTRIBUTES_KEY
        if may_be_component and not key.startswith(ATTRIBUTE_PREFIX) and any(map(self._has_id, _iter_objects(value))):
            raise InvalidArgument(
                f"the key {key!r} contains objects with ids: select each key that contains components with "
                "--children-column, or pass --children-column none if there is none"
            )
        return False


def _read_nodes(iter_nodes: Callable[[dict[str, None]], Iterator[_Node]], options: ReadOptions) -> PartsList:
    """Collect the keys in a first pass, because any object can add one."""
    keys: dict[str, None] = {}
    children_keys: dict[str, None] = {}
    is_nested = False
    for row_number, depth, fields in iter_nodes(children_keys):
        keys |= dict.fromkeys(fields)
        is_nested = is_nested or depth > 0
        if len(keys) > MAX_DISTINCT_KEYS:
            raise InvalidArgument(
                f'row {row_number}: the file has more than {MAX_DISTINCT_KEYS} distinct keys: nest them in "attributes"'
            )
    if not keys:
        raise InvalidArgument("the file is empty")
    header = list(keys | children_keys)
    if is_nested:
        options = replace(options, columns={**options.columns, "children": list(children_keys), "level": [NO_COLUMN]})
    iter_nodes_again = partial(iter_nodes, children_keys)
    profile = TableProfile(header, lambda: (_to_cells(node, header) for node in iter_nodes_again()), options.null_texts)
    columns = map_columns(profile, options.columns)
    return PartsList(columns, _parse_rows(iter_nodes_again(), columns, options))


def _parse_rows(nodes: Iterable[_Node], columns: ColumnMapping, options: ReadOptions) -> Iterator[Row]:
    parser, header, indexes = RowParser(columns, options, verbatim=True), columns.names, columns.indexes_by_role
    lot_keys = [header[index] for index in indexes["lot"]]
    scalar_keys = [header[index] for role in indexes.keys() - {"lot", "holds"} for index in indexes[role]]
    id_indexes = [] if options.literal_ids else [*indexes["id"], *indexes["parent"], *indexes["lot"]]
    ids_by_depth: list[str] = []
    for node in nodes:
        row_number, depth, fields = node
        if invalid_keys := [key for key in scalar_keys if _has_type(fields.get(key), _ARRAY + _OBJECT)]:
            raise InvalidArgument(f"row {row_number}: {invalid_keys[0]!r} must be a string or a number")
        attributes, lots = _pop_attributes(node), _pop_lots(node, lot_keys)
        cells = _to_cells(node, header)
        for index in id_indexes:
            if not _has_type(fields.get(header[index]), _STRING) and resembles_altered_id(text := cells[index]):
                cells[index] = AmbiguousCell(text, f"is not an integer or a string: quote it, or pass --null {text}")
        if (row := parser.parse_row(row_number, cells, ids_by_depth[depth - 1] if depth else "")) is None:
            continue
        row.attributes.update(attributes)
        row.lots.extend(lots)
        ids_by_depth[depth:] = [row.id]
        yield row
    yield from parser.iter_ancestor_rows()


def _pop_attributes(node: _Node) -> dict[str, str]:
    if not _has_type(node.fields.get(ATTRIBUTES_KEY), _OBJECT):
        return {}
    values = _decode_object(node.fields.pop(ATTRIBUTES_KEY))
    return {name: _to_text(node, value) for name, value in values.items() if not _has_type(value, _NULL)}


def _pop_lots(node: _Node, lot_keys: Collection[str]) -> list[str]:
    """Remove the lot keys that have an array from `node`, and return their elements."""
    lot_ids = []
    for key in lot_keys:
        if _has_type(value := node.fields.get(key), _ARRAY + _OBJECT):
            lots = _decode_array(node.fields.pop(key)) if _has_type(value, _ARRAY) else [node.fields[key]]
            if not all(_has_type(lot, _STRING) or bytes(lot).isdigit() for lot in lots):
                raise InvalidArgument(f"row {node.row_number}: each lot in {key!r} must be a string or an integer")
            lot_ids += [_to_text(node, lot) for lot in lots]
    return lot_ids


def _to_cells(node: _Node, header: Sequence[str]) -> list[str]:
    return [_to_text(node, node.fields[key]) if key in node.fields else "" for key in header]


def _to_text(node: _Node, value: msgspec.Raw) -> str:
    """Return the content of a string, "" for null, and the JSON source of any other value."""
    try:
        if _has_type(value, _STRING):
            return _decode_string(value)
        return "" if _has_type(value, _NULL) else bytes(value).decode()
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidArgument(f"row {node.row_number} is not valid JSON ({error})") from None


def _has_type(value: msgspec.Raw | None, first_bytes: bytes) -> bool:
    return value is not None and memoryview(value)[0] in first_bytes


def _contains_objects(value: msgspec.Raw) -> bool:
    """Return whether `value` is an object, or an array that starts with one."""
    if _has_type(value, _ARRAY):
        return any(_has_type(element, _OBJECT) for element in _decode_array(value)[:1])
    return _has_type(value, _OBJECT)


def _prefer_arrays(fields: RawObject, keys: list[str]) -> list[str]:
    return [key for key in keys if _has_type(fields[key], _ARRAY)] or keys


def _iter_objects(value: msgspec.Raw) -> Iterator[RawObject]:
    return map(_decode_object, _decode_array(value) if _has_type(value, _ARRAY) else [value])
