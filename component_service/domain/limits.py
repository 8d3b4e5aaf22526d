"""The limits of the component service, and their validators.

The limits keep every component under MAX_COMPONENT_BYTES, so 100 of them are within a transaction's limit of 4 MB.
"""

import time
from collections.abc import Mapping, Sized

from common.errors import InvalidArgument
from component_service.domain.timestamps import format_time

MAX_COMPONENT_BYTES = 40_000
MAX_TEXT_BYTES = 256  # an id, type, slot, lot id or request id
MAX_TEXT = "\U0010ffff" * (MAX_TEXT_BYTES // 4)  # the last such text in key order, at 4 bytes per code point
MAX_REASON_BYTES = 2000
MAX_ATTRIBUTES = 1000
MAX_ATTRIBUTE_BYTES = 16 * 1024
MAX_TREE_LEVELS = 64  # a write updates every ancestor in one transaction
MAX_CHILDREN = 100_000
MAX_LOTS_PER_COMPONENT = 50
MAX_SOURCES_PER_LOT = 1000
MAX_OPEN_HOLDS = 100  # placed on one component, or on one lot
MAX_CLOCK_SKEW_SECONDS = 300

MAX_COMPONENTS_PER_WRITE = 5000
MAX_COMPONENTS_PER_GET = 1000
MAX_COMPONENTS_PER_SUBTREE = 2_000_000
MAX_TYPES_PER_FILTER = 100
MAX_REQUIREMENTS = 100
MAX_BLOCKERS = 1000
MAX_HOLDS_PER_PAGE = 1000
MAX_ROWS_PER_PAGE = 5000
MAX_EVENTS_PER_PAGE = 1000
MAX_MESSAGE_BYTES = 3_000_000
MAX_BATCH_RESPONSE_BYTES = 4_000_000


def validate_text(field: str, text: str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    if (size_bytes := len(text.encode())) > max_bytes:
        raise InvalidArgument(f"{field} takes at most {max_bytes:,} bytes, not {size_bytes:,}")
    return text


def validate_id(field: str, text: str) -> str:
    if not text:
        raise InvalidArgument(f"{field} is required")
    return validate_text(field, text)


def validate_count(field: str, items: Sized, max_count: int, min_count: int = 1) -> None:
    if not min_count <= len(items) <= max_count:
        raise InvalidArgument(f"{field} takes {min_count} to {max_count:,} entries, not {len(items):,}")


def validate_attributes(field: str, attributes: Mapping[str, str]) -> dict[str, str]:
    validate_count(field, attributes, MAX_ATTRIBUTES, min_count=0)
    validated = {name: attributes[name] for name in attributes}  # twice as fast as `dict` on a protobuf map
    if "" in validated:
        raise InvalidArgument(f"{field} has an attribute with no name")
    validate_text(field, "".join([*validated, *validated.values()]), MAX_ATTRIBUTE_BYTES)
    return validated


def validate_not_future(field: str, microseconds: int) -> int:
    if microseconds > (time.time() + MAX_CLOCK_SKEW_SECONDS) * 1e6:
        raise InvalidArgument(
            f"{field} is {format_time(microseconds)}, "
            f"more than {MAX_CLOCK_SKEW_SECONDS // 60} minutes ahead of the server's clock"
        )
    return microseconds
