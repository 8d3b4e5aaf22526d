"""A component's `Path` (`V1|B11|M111`) and `GraphId` (`V1#3`), which are its key in GSI2."""

from collections.abc import Sequence
from urllib.parse import unquote

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from common.store.limits import MAX_SORT_KEY_BYTES
from component_service.domain.records import ComponentRecord

_MIN_TRUNCATED_PATH_BYTES = MAX_SORT_KEY_BYTES - 3  # truncation drops a partial UTF-8 character, of up to 3 bytes


class TreePosition(Struct, frozen=True, gc=False):
    """`tree` is the root's escaped id, and `path_version` is the maximum `linked_at` on the path from the root."""

    tree: str
    path: str
    path_version: int

    def get_child_position(self, child_id: str, linked_at: int) -> TreePosition:
        segment, path_version = _escape_id(child_id), max(self.path_version, linked_at)
        if not self.tree:
            return TreePosition(segment, segment, path_version)
        path = f"{self.path}|{segment}"
        if _is_at_max_length(path):
            truncated_path = path.encode()[:MAX_SORT_KEY_BYTES].decode(errors="ignore")
            path = self.path if _is_at_max_length(self.path) else truncated_path
        return TreePosition(self.tree, path, path_version)

    def get_index_attributes(self, id: str, shard_count: int) -> dict[str, str | int]:
        """Return the `ComponentRecord` fields of the component `id` at this position."""
        shard = get_shard(id, shard_count)
        return {"graph_id": f"{self.tree}#{shard}", "path": self.path, "path_version": self.path_version}


ROOT_PARENT_POSITION = TreePosition("", "", 0)
"""A sentinel whose child positions are roots."""


def compute_position(ancestor_path: Sequence[ComponentRecord]) -> TreePosition:
    """Return the position of the last component of `ancestor_path`, which starts at the root."""
    position = ROOT_PARENT_POSITION
    for component in ancestor_path:
        position = position.get_child_position(component.id, component.linked_at)
    return position


def get_shard(id: str, shard_count: int) -> int:
    return xxh3_64_intdigest(id.encode()) % shard_count + 1


def list_graph_ids(component: ComponentRecord, shard_count: int) -> list[str]:
    """Return the `GraphId` of every shard of the tree that `component` is indexed in."""
    tree = component.graph_id.partition("#")[0]
    return [f"{tree}#{shard}" for shard in range(1, shard_count + 1)]


def get_descendant_prefix(path: str) -> str:
    """Return the prefix of the descendants' paths. If `path` is at the maximum length, other components match too."""
    return path if _is_at_max_length(path) else f"{path}|"


def parse_ancestor_ids(path: str) -> list[str]:
    """Return the ancestor ids in `path`, root first. A truncated path may omit the nearest ancestors."""
    return [unquote(segment) for segment in path.split("|")[:-1]]


def _escape_id(id: str) -> str:
    return id.replace("%", "%25").replace("|", "%7C").replace("#", "%23")


def _is_at_max_length(path: str) -> bool:
    return len(path.encode()) >= _MIN_TRUNCATED_PATH_BYTES
