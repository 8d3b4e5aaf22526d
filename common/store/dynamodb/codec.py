"""Conversion between records and DynamoDB JSON, where each attribute value is tagged with its type: {"S": "a"}."""

from collections.abc import Callable, Iterable
from itertools import starmap
from operator import attrgetter
from typing import Any, get_args, get_origin

import msgspec
from msgspec import Struct, field

from common.errors import DataLoss
from common.store.tables import Record, cache_per_record_type, get_stored_names

type Json = dict[str, Any]


def encode_value(value: object) -> Json:
    match value:
        case str():
            return {"S": value}
        case bool():
            return {"BOOL": value}
        case int():
            return {"N": str(value)}
        case bytes():
            return {"B": value}
        case dict():
            return {"M": {name: encode_value(element) for name, element in value.items()}}
        case tuple():
            return {"L": [encode_value(element) for element in value]}
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def encode_record(record: Record) -> Json:
    attributes = zip(get_stored_names(type(record)).values(), msgspec.structs.astuple(record), strict=True)
    return {name: encode_value(value) for name, value in attributes if value is not None}


class _AttributeValue(Struct, frozen=True, gc=False):
    pass


class _StringValue(_AttributeValue, frozen=True):
    value: str = field(name="S")


class _NumberValue(_AttributeValue, frozen=True):
    value: int = field(name="N")


class _BoolValue(_AttributeValue, frozen=True):
    value: bool = field(name="BOOL")


class _BinaryValue(_AttributeValue, frozen=True):
    value: bytes = field(name="B")


class _MapValue(_AttributeValue, frozen=True):
    elements: dict[str, _StringValue] = field(name="M")

    @property
    def value(self) -> dict[str, str]:
        return {name: text.value for name, text in self.elements.items()}


class _ListValue[B: (_StringValue, _NumberValue)](_AttributeValue, frozen=True):
    elements: list[B] = field(name="L")

    @property
    def value(self) -> tuple[str | int, ...]:
        return tuple([element.value for element in self.elements])


class _DefaultValue(_AttributeValue, frozen=True):
    """Supplies the field's default for an absent attribute."""

    value: Any


_ATTRIBUTE_VALUE_TYPES: dict[Any, Any] = {
    str: _StringValue,
    int: _NumberValue,
    bool: _BoolValue,
    bytes: _BinaryValue,
    dict[str, str]: _MapValue,
    tuple[str, ...]: _ListValue[_StringValue],
    tuple[int, ...]: _ListValue[_NumberValue],
}


class ConsumedCapacity(Struct, rename="pascal"):
    capacity_units: float = 0


class Response[Item, Responses](Struct, rename="pascal"):
    """The fields that this backend reads from the response to any action."""

    items: list[Item] = []
    last_evaluated_key: Json | None = None
    responses: Responses | None = None
    unprocessed_keys: Json = {}
    unprocessed_items: Json = {}
    consumed_capacity: ConsumedCapacity | list[ConsumedCapacity] = []


type ResponseDecoder = msgspec.json.Decoder[Response[Any, Any]]


def create_response_decoder(item_type: Any, responses_type: Any) -> ResponseDecoder:
    return msgspec.json.Decoder(Response[item_type, responses_type], strict=False)  # DynamoDB sends numbers as strings


def decode_response(decoder: ResponseDecoder, body: bytes) -> Response[Any, Any]:
    try:
        return decoder.decode(body)
    except msgspec.DecodeError as error:
        raise DataLoss(f"DynamoDB's response has an item that is corrupt or has another schema: {error}") from error


UNTYPED_DECODER = create_response_decoder(Json, list[dict[str, Json] | None])


class ItemDecoder[R]:
    """Converts parsed items of `item_type` to records. The parsing and conversion loops both run in C."""

    def __init__(self, item_type: Any, decode_items: Callable[[Iterable[Any]], list[R]]) -> None:
        self.item_type = item_type
        self.page_decoder = create_response_decoder(item_type, None)
        self.decode_items = decode_items

    def decode_item(self, item: Json) -> R:
        return self.decode_items([msgspec.convert(item, self.item_type, strict=False)])[0]


@cache_per_record_type
def get_item_decoder(record_type: type[Record]) -> ItemDecoder[Any]:
    fields = msgspec.structs.fields(record_type)
    item_type = msgspec.defstruct(record_type.__name__, map(_define_item_field, fields), kw_only=True, gc=False)
    get_values = attrgetter(*[f"{info.name}.value" for info in fields])
    return ItemDecoder(item_type, lambda items: list(starmap(record_type, map(get_values, items))))


def _define_item_field(info: msgspec.structs.FieldInfo) -> tuple[str, Any, Any]:
    is_optional = get_origin(info.type) is not tuple and type(None) in get_args(info.type)
    value_type = _ATTRIBUTE_VALUE_TYPES[get_args(info.type)[0] if is_optional else info.type]
    if info.required:
        return info.name, value_type, field(name=info.encode_name)
    if info.default is msgspec.NODEFAULT:
        return (
            info.name,
            value_type,
            field(name=info.encode_name, default_factory=lambda: _DefaultValue(info.default_factory())),
        )
    return info.name, value_type, field(name=info.encode_name, default=_DefaultValue(info.default))
