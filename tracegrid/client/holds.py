"""The result of placing a hold."""

from typing import Self

from tracegrid.components.v1 import components_pb2 as pb


class PlacedHold(str):
    """A hold's id, with the other fields of PlaceHoldResponse.

    `released` is True if the request was a repeat, and its hold has since been released: nothing is held.
    """

    released: bool
    missing_ids: list[str]
    unparsable_ids: list[str]
    unparsable_count: int

    @classmethod
    def from_response(cls, response: pb.PlaceHoldResponse) -> Self:
        hold = cls(response.hold_id)
        hold.released, hold.unparsable_count = response.released, response.unparsable_count
        hold.missing_ids, hold.unparsable_ids = list(response.missing_ids), list(response.unparsable_ids)
        return hold
