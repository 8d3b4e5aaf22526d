"""The cell of an export's `open_holds` column: a JSON array of Hold messages."""

import json
from collections.abc import Iterable
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from common.errors import InvalidArgument
from tracegrid.components.v1.components_pb2 import Hold, Row


def to_json_objects(holds: Iterable[Hold]) -> list[dict[str, Any]]:
    return [MessageToDict(hold, preserving_proto_field_name=True) for hold in holds]


def format_holds(holds: Iterable[Hold]) -> str:
    objects = to_json_objects(holds)
    return json.dumps(objects) if objects else ""


def parse_holds(text: str) -> Iterable[Hold]:
    if not text:
        return ()
    try:
        return ParseDict({"holds": json.loads(text)}, Row()).holds
    except ValueError, ParseError, RecursionError:
        raise InvalidArgument(
            f"{text[:60]!r} is not the list of holds that an export writes: "
            "import the column as an attribute with --holds-column none"
        ) from None
