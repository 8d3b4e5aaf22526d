"""Maps every RPC to a request and a substring of its response. They succeed in order on the compatibility fixture."""

from component_service.domain.holds import make_hold_id

POINTS = [{"latitude": -33.9, "longitude": -0.1}]

RPC_EXAMPLES = {
    "ListDatasets": ({}, "lossless"),
    "StreamMonths": (
        {"points": POINTS, "measures": ["t"], "from_month": "2019-12", "to_month": "2019-12"},
        "-33.9-359.9",
    ),
    "StreamSeries": ({"points": POINTS, "measures": ["tp"], "interval": "INTERVAL_DAY"}, "STATISTIC_SUM"),
    "StreamArea": (
        {"area": {"north": -33, "west": -1, "south": -34, "east": 1}, "measures": ["t"], "interval": "INTERVAL_MONTH"},
        "longitudes",
    ),
    "StreamNormals": ({"points": POINTS, "measures": ["t"]}, "yearCounts"),
    "GetComponent": ({"id": "M2", "with_path": True}, "V1"),
    "BatchGetComponents": ({"ids": ["M2", "absent"]}, "missingIds"),
    "ListChildren": ({"id": "B1"}, "M2"),
    "GetSubtree": ({"id": "V1"}, "M2"),
    "GetLineage": ({"id": "C1", "as_of": "2026-03-02T11:30:00Z"}, "V1"),
    "ListHistory": ({"id": "B1"}, "wrong scan"),
    "Recall": ({"lot_id": "lithium-7"}, "V1"),
    "SearchComponents": ({"filter": {"id_prefix": "M", "within_id": "V1"}}, "M2"),
    "GetLot": ({"lot_id": "lithium-7"}, "cathode-3"),
    "ListLots": ({"prefix": "lithium"}, "lithium-7"),
    "TraceLots": ({"id": "V1"}, "lithium-7"),
    "ListHolds": ({"id": "V1"}, "moisture"),
    "ListOpenHolds": ({}, "moisture"),
    "CheckShipment": ({"id": "V1"}, "BLOCKER_KIND_HELD"),
    "ExportComponents": ({}, "cathode-3"),
    "CreateComponents": ({"components": [{"id": "B2"}, {"id": "M3", "parent_id": "B2"}, {"id": "M4"}]}, "receipt"),
    "UpdateComponents": ({"updates": [{"id": "M3", "set": {"grade": "A"}}]}, "etags"),
    "Replace": ({"old_id": "M3", "new_id": "M4"}, "B2"),
    "Assemble": ({"parent_id": "V2", "children": [{"id": "B2"}]}, "receipt"),
    "Remove": ({"id": "M2"}, "B1"),
    "RecordLot": ({"lot_id": "nickel-1", "ids": ["M4"]}, "receipt"),
    "PlaceHold": ({"lot_id": "nickel-1", "request_id": "hold-1"}, make_hold_id("hold-1")),
    "StreamPlaceHold": ({"request": {"filter": {"id_prefix": "M4"}, "request_id": "hold-2"}}, make_hold_id("hold-2")),
    "ReleaseHold": ({"hold_id": make_hold_id("hold-1")}, "receipt"),
    "ImportComponents": ({"rows": [{"id": "V3"}, {"id": "B3", "parent_id": "V3"}]}, "created"),
    "CheckComponents": ({}, "checked"),
}
