"""The `tracegrid` command, patched to find and write no snapshot, so that reads query the indexes."""

from unittest import mock

from component_service.domain.ledger_keys import make_snapshot_key
from component_service.storage import snapshots
from tracegrid_cli.main import main


def disable_snapshots():
    return mock.patch.multiple(
        snapshots, MAX_CANDIDATES=0, make_snapshot_key=lambda id, *kind: make_snapshot_key(f"{id}-absent", *kind)
    )


if __name__ == "__main__":
    with disable_snapshots():
        main()
