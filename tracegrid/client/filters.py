"""The filter of a search, a recall or a hold, and the result that also lists what it could not select."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import Any

from tracegrid.client.base import to_string_list
from tracegrid.components.v1 import components_pb2 as pb

type FilterLike = pb.Filter | Mapping[str, Any]


class SelectionResult[T](list[T]):
    """A list of results, with the ids that need a decision by the caller.

    `missing_ids` are requested ids that match no component. `unparsable_ids` are components with an attribute value
    that a range of the filter cannot parse.
    """

    def __init__(
        self, results: Iterable[T], messages: Sequence[pb.RecallResponse | pb.SearchComponentsResponse]
    ) -> None:
        super().__init__(results)
        self.missing_ids: list[str] = [id for message in messages for id in getattr(message, "missing_ids", ())]
        self.unparsable_ids = [id for message in messages for id in message.unparsable_ids]


def to_filter(value: FilterLike | None) -> pb.Filter | None:
    """Convert a mapping of Filter's fields. `types` and `equals` may be one `str`, and a date may be a `date`."""
    if not isinstance(value, Mapping):
        return value
    attributes = [_to_condition(item) if isinstance(item, Mapping) else item for item in value.get("attributes", ())]
    return pb.Filter(**{**value, "types": to_string_list(value.get("types", ())), "attributes": attributes})


def _to_condition(fields: Mapping[str, Any]) -> pb.AttributeCondition:
    fields = {**fields, "equals": to_string_list(fields.get("equals", ()))}
    if isinstance(ends := fields.get("date_range"), Mapping):
        fields["date_range"] = {name: end.isoformat() if isinstance(end, date) else end for name, end in ends.items()}
    return pb.AttributeCondition(**fields)
