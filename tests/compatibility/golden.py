"""Format 1, as commit d297bdf encoded it. Existing stores contain these bytes: never update a value to fix a test.

The golden page tokens are in `v1-extended/calls.jsonl`, because they refer to the clocks of that store.
"""

# The statements that create each table and its indexes.
SQLITE_SCHEMAS = {
    "parts": [
        (
            'CREATE TABLE "parts" ("id" TEXT, "parent_id" TEXT, "graph_id" TEXT, "path" TEXT, item BLOB NOT NUL'
            'L, UNIQUE ("id"))'
        ),
        'CREATE INDEX "parts GSI1" ON "parts" ("parent_id", "id") WHERE "parent_id" IS NOT NULL',
        'CREATE INDEX "parts GSI2" ON "parts" ("graph_id", "path") WHERE "graph_id" IS NOT NULL',
    ],
    "ledger": ['CREATE TABLE "ledger" ("subject" TEXT, "key" TEXT, item BLOB NOT NULL, UNIQUE ("subject", "key"))'],
    "meta": ['CREATE TABLE "meta" ("service" TEXT, item BLOB NOT NULL, UNIQUE ("service"))'],
    "weather-catalog": [
        'CREATE TABLE "weather-catalog" ("shelf" TEXT, "name" TEXT, item BLOB NOT NULL, UNIQUE ("shelf", "name"))'
    ],
    "weather.era5": [
        (
            'CREATE TABLE "weather.era5" ("cell" TEXT, "measure_month" TEXT, item BLOB NOT NULL, UNIQUE ("cell"'
            ', "measure_month"))'
        )
    ],
}

# The key columns, and the MessagePack in the `item` column.
SQLITE_ROWS = {
    "component": {
        "id": "C1",
        "parent_id": "M1",
        "graph_id": "V1#2",
        "path": "V1|M1|C1",
        "item": (
            b"\xde\x00\x1b\xabComponentId\xa2C1\xa4Type\xa4cell\xaaAttributes\x81\xa5grade\xa1A\xa7Version\x02"
            b"\xa9CreatedAt\x03\xa9CreatedBy\xa6line-3\xa6MadeAt\x04\xa4Lots\x91\xa5lot-1\xa5Holds\x91\xa6hold-"
            b"1\xa8ParentId\xa2M1\xa4Slot\xa5front\xa8LinkedAt\x05\xa5Since\x06\xa8FitEntry\x07\xa6LeftAt\x08"
            b"\xa7GraphId\xa4V1#2\xa4Path\xa8V1|M1|C1\xa5Stamp\t\xa5Clock\n\xa7TreeSum\xcf\xff\xff\xff\xff\xff"
            b"\xff\xff\xff\xa8ChildSum\x0c\xa5Sizes\x92\r\x0e\xa9HeldBelow\x0f\xa6Nested\xc3\xadMemberEntries"
            b"\x10\xabLinkEntries\x11\xabNoteEntries\x12"
        ),
    },
    "component_defaults": {
        "id": "C1",
        "parent_id": None,
        "graph_id": "C1#1",
        "path": "C1",
        "item": (
            b"\xde\x00\x1b\xabComponentId\xa2C1\xa4Type\xa0\xaaAttributes\x80\xa7Version\x01\xa9CreatedAt\x00"
            b"\xa9CreatedBy\xa0\xa6MadeAt\xd3\xf2\x1fILX\x9c\x00\x00\xa4Lots\x90\xa5Holds\x90\xa8ParentId\xc0"
            b"\xa4Slot\xa0\xa8LinkedAt\x00\xa5Since\xd3\xf2\x1fILX\x9c\x00\x00\xa8FitEntry\x00\xa6LeftAt\xd3"
            b"\xf2\x1fILX\x9c\x00\x00\xa7GraphId\xa4C1#1\xa4Path\xa2C1\xa5Stamp\x00\xa5Clock\x00\xa7TreeSum\x00"
            b"\xa8ChildSum\x00\xa5Sizes\x90\xa9HeldBelow\x00\xa6Nested\xc2\xadMemberEntries\x00\xabLinkEntries"
            b"\x00\xabNoteEntries\x00"
        ),
    },
    "ledger_entry": {
        "subject": "lot#L1",
        "key": "head",
        "item": b"\x84\xa7Subject\xa6lot#L1\xa8EntryKey\xa4head\xa5Clock\n\xa4Body\xc4\x01\x80",
    },
    "ledger_entry_defaults": {
        "subject": "reindex#1",
        "key": "C1",
        "item": b"\x84\xa7Subject\xa9reindex#1\xa8EntryKey\xa2C1\xa5Clock\n\xa4Body\xc4\x00",
    },
    "metadata": {
        "service": "components",
        "item": (
            b"\x84\xa7Service\xaacomponents\xa7Version\x01\xa8Settings\x81\xa6shards\xa14\xabCopyingFrom\xadsql"
            b"ite:source"
        ),
    },
    "metadata_defaults": {
        "service": "weather",
        "item": b"\x84\xa7Service\xa7weather\xa7Version\x01\xa8Settings\x80\xabCopyingFrom\xc0",
    },
    "catalog_entry": {
        "shelf": "datasets",
        "name": "era5",
        "item": b"\x84\xa5Shelf\xa8datasets\xa4Name\xa4era5\xa8Revision\x07\xa7Dataset\xa2{}",
    },
    "block": {
        "cell": "41.9-20.8",
        "measure_month": "t-2019-12",
        "item": (b"\x83\xa7lat-lng\xa941.9-20.8\xb0measure-year-mon\xa9t-2019-12\xa5block\xc4\x02\x01\x02"),
    },
}

# The key attributes of each table and index, and the non-key attributes that each index projects.
DYNAMODB_SCHEMAS = {
    "parts": {
        "key": ["ComponentId"],
        "indexes": {
            "GSI1": {
                "key": ["ParentId", "ComponentId"],
                "projection": ["Attributes", "Clock", "HeldBelow", "Sizes", "Slot", "Type", "Version"],
            },
            "GSI2": {"key": ["GraphId", "Path"], "projection": ["LinkedAt", "ParentId", "Slot", "Type"]},
        },
    },
    "ledger": {"key": ["Subject", "EntryKey"], "indexes": {}},
    "meta": {"key": ["Service"], "indexes": {}},
    "weather-catalog": {"key": ["Shelf", "Name"], "indexes": {}},
    "weather.era5": {"key": ["lat-lng", "measure-year-mon"], "indexes": {}},
}

# Attribute values, as Scan returns them.
DYNAMODB_ITEMS = {
    "component": {
        "ComponentId": {"S": "C1"},
        "Type": {"S": "cell"},
        "Attributes": {"M": {"grade": {"S": "A"}}},
        "Version": {"N": "2"},
        "CreatedAt": {"N": "3"},
        "CreatedBy": {"S": "line-3"},
        "MadeAt": {"N": "4"},
        "Lots": {"L": [{"S": "lot-1"}]},
        "Holds": {"L": [{"S": "hold-1"}]},
        "ParentId": {"S": "M1"},
        "Slot": {"S": "front"},
        "LinkedAt": {"N": "5"},
        "Since": {"N": "6"},
        "FitEntry": {"N": "7"},
        "LeftAt": {"N": "8"},
        "GraphId": {"S": "V1#2"},
        "Path": {"S": "V1|M1|C1"},
        "Stamp": {"N": "9"},
        "Clock": {"N": "10"},
        "TreeSum": {"N": "18446744073709551615"},
        "ChildSum": {"N": "12"},
        "Sizes": {"L": [{"N": "13"}, {"N": "14"}]},
        "HeldBelow": {"N": "15"},
        "Nested": {"BOOL": True},
        "MemberEntries": {"N": "16"},
        "LinkEntries": {"N": "17"},
        "NoteEntries": {"N": "18"},
    },
    "component_defaults": {
        "ComponentId": {"S": "C1"},
        "Type": {"S": ""},
        "Attributes": {"M": {}},
        "Version": {"N": "1"},
        "CreatedAt": {"N": "0"},
        "CreatedBy": {"S": ""},
        "MadeAt": {"N": "-1000000000000000000"},
        "Lots": {"L": []},
        "Holds": {"L": []},
        "Slot": {"S": ""},
        "LinkedAt": {"N": "0"},
        "Since": {"N": "-1000000000000000000"},
        "FitEntry": {"N": "0"},
        "LeftAt": {"N": "-1000000000000000000"},
        "GraphId": {"S": "C1#1"},
        "Path": {"S": "C1"},
        "Stamp": {"N": "0"},
        "Clock": {"N": "0"},
        "TreeSum": {"N": "0"},
        "ChildSum": {"N": "0"},
        "Sizes": {"L": []},
        "HeldBelow": {"N": "0"},
        "Nested": {"BOOL": False},
        "MemberEntries": {"N": "0"},
        "LinkEntries": {"N": "0"},
        "NoteEntries": {"N": "0"},
    },
    "ledger_entry": {
        "Subject": {"S": "lot#L1"},
        "EntryKey": {"S": "head"},
        "Clock": {"N": "10"},
        "Body": {"B": "gA=="},
    },
    "ledger_entry_defaults": {
        "Subject": {"S": "reindex#1"},
        "EntryKey": {"S": "C1"},
        "Clock": {"N": "10"},
        "Body": {"B": ""},
    },
    "metadata": {
        "Service": {"S": "components"},
        "Version": {"N": "1"},
        "Settings": {"M": {"shards": {"S": "4"}}},
        "CopyingFrom": {"S": "sqlite:source"},
    },
    "metadata_defaults": {"Service": {"S": "weather"}, "Version": {"N": "1"}, "Settings": {"M": {}}},
    "catalog_entry": {
        "Shelf": {"S": "datasets"},
        "Name": {"S": "era5"},
        "Revision": {"N": "7"},
        "Dataset": {"S": "{}"},
    },
    "block": {"lat-lng": {"S": "41.9-20.8"}, "measure-year-mon": {"S": "t-2019-12"}, "block": {"B": "AQI="}},
}

# The subject and the sort key of each kind of ledger entry.
LEDGER_KEYS = {
    "children": ("part#C#1", "members#0000000012"),
    "ended_link": ("part#C#1", "links#0000000012"),
    "audit": ("part#C#1", "notes#0000000012"),
    "lot": ("lot#L1", "head"),
    "lot_graph": ("lot#", "head"),
    "lot_components": ("lot#L1", "parts#00000000000000000034#r1"),
    "added_sources": ("lot#L1", "from#00000000000000000034#r1"),
    "voided_sources": ("lot#L1", "void#00000000000000000034#r1"),
    "derived_lot": ("lot#L0", "into#L1"),
    "hold": ("hold#H1", "head"),
    "hold_list": ("hold#H1", "parts#0000000012"),
    "hold_task": ("follow-ups", "00000000000000000034#r1"),
    "receipt": ("request#r1", "receipt"),
    "reindex_task": ("reindex#4", "C1"),
}

# The MessagePack in a ledger entry's `Body`.
LEDGER_BODIES = {
    "children": (
        b"\x84\xa6author\x84\xaarequest_id\xa2r1\xa2by\xa6line-3\xa6reason\xa6rework\xaboccurred_at\x01\xa6"
        b"fitted\x91\x94\xa2C1\xa4cell\xa5front\x02\xa5taken\x91\x95\xa2C2\xa4rear\x03\x04\xc3\xa7retyped"
        b"\x81\xa2C3\xa6module"
    ),
    "children_defaults": b"\x81\xa6author\x81\xaarequest_id\xa2r1",
    "ended_link": (
        b"\x86\xa6author\x84\xaarequest_id\xa2r1\xa2by\xa6line-3\xa6reason\xa6rework\xaboccurred_at\x01\xa9"
        b"parent_id\xa2M1\xa9fit_entry\x05\xa5since\x02\xa5taken\x95\xa2C2\xa4rear\x03\x04\xc3\xa6new_id"
        b"\xa2C1"
    ),
    "ended_link_defaults": (
        b"\x85\xa6author\x81\xaarequest_id\xa2r1\xa9parent_id\xa2M1\xa9fit_entry\x05\xa5since\x02\xa5taken"
        b"\x95\xa2C2\xa4rear\x03\x04\xc3"
    ),
    "audit": (
        b"\x82\xa6author\x84\xaarequest_id\xa2r1\xa2by\xa6line-3\xa6reason\xa6rework\xaboccurred_at\x01\xa5"
        b"notes\x93\x84\xa4type\xa6Edited\xa5types\x92\xa4cell\xa6module\xa6before\x81\xa5grade\xa1B\xa5aft"
        b"er\x81\xa5grade\xa1A\x83\xa4type\xa6Tagged\xa6lot_id\xa2L1\xa4void\xc3\x86\xa4type\xa4Held\xa7hol"
        b"d_id\xa2H1\xa6reason\xa8moisture\xa6lot_id\xa2L1\xa5scrap\xc3\xa6lifted\xc3"
    ),
    "audit_event_defaults": (
        b"\x82\xa6author\x81\xaarequest_id\xa2r1\xa5notes\x93\x81\xa4type\xa6Edited\x82\xa4type\xa6Tagged"
        b"\xa6lot_id\xa2L1\x83\xa4type\xa4Held\xa7hold_id\xa2H1\xa6reason\xa8moisture"
    ),
    "audit_defaults": b"\x81\xa6author\x81\xaarequest_id\xa2r1",
    "id_list": (
        b"\x82\xa6author\x84\xaarequest_id\xa2r1\xa2by\xa6line-3\xa6reason\xa6rework\xaboccurred_at\x01\xa3"
        b"ids\x91\xa2C1"
    ),
    "id_list_defaults": b"\x82\xa6author\x81\xaarequest_id\xa2r1\xa3ids\x90",
    "lot": b"\x83\xa9made_from\x91\xa2L0\xa5holds\x91\xa2H1\xaaderived_by\xa2r0",
    "lot_defaults": b"\x80",
    "hold": (
        b"\x86\xa6author\x84\xaarequest_id\xa2r1\xa2by\xa6line-3\xa6reason\xa6rework\xaboccurred_at\x01\xa9"
        b"placed_at\x02\xa6lot_id\xa2L1\xa5scrap\xc3\xa5lists\x03\xabreleased_by\x81\xaarequest_id\xa2r2"
    ),
    "hold_defaults": b"\x82\xa6author\x81\xaarequest_id\xa2r1\xa9placed_at\x02",
    "receipt": (
        b"\x87\xa6digest\xc4\x06digest\xa5clock\x01\xa4done\x02\xa7results\x91\xa2M1\xb0follow_up_clocks"
        b"\x91\x03\xa5parts\x91\xa2C1\xa7entries\x91\x92\xa6lot#L1\xa4head"
    ),
    "receipt_defaults": b"\x81\xa6digest\xc4\x06digest",
    "hold_task": (
        b"\x88\xa6author\x84\xaarequest_id\xa2r1\xa2by\xa6line-3\xa6reason\xa6rework\xaboccurred_at\x01\xa8"
        b"write_id\xa2w1\xa5holds\x91\xa2H1\xb0holds_above_lots\x91\xa2L1\xa5parts\x91\xa2C1\xb0parts_below"
        b"_lots\x91\xa2L2\xaclisted_parts\xc3\xaclots_changed\xc3"
    ),
    "hold_task_defaults": b"\x82\xa6author\x81\xaarequest_id\xa2r1\xa8write_id\xa2w1",
}

# The `digest` of a receipt, in hexadecimal.
REQUEST_DIGESTS = {
    "create": "a22704021d45e243e0f43a25521c3dce",
    "create_defaults": "3c94c348ed4302d15bc0a4dfc1fc2d53",
    "update": "ad5d66b6ce43efe3d000d7f938fadcfb",
    "update_defaults": "adb0d7e6ba0199a2dbed4cc352bd5b8b",
    "attach": "d97f04af2001c3c02e876271a89245be",
    "attach_defaults": "b4e79d884912ec8371ee0cbbda7251e9",
    "remove": "7422d3a5f718cc2ddc1574b36dcf9605",
    "remove_defaults": "09902b4d251418b0a6691e7a83fb9739",
    "replace": "bbfd1d2e39fa240e2051689351c5c354",
    "replace_defaults": "b472911e57cf5531b7e3d2e5f4ec401e",
    "add_to_lot": "7b164d1649a355f8a697dfbcb9ed4dce",
    "add_to_lot_defaults": "0b8c46baab2a77e459ce8797c00e223e",
    "add_source_lot": "4481d6bed3ba28e07f20209faba0aeea",
    "add_source_lot_defaults": "c97d741e8b09fabbfd8d489327a19077",
    "create_lot": "cdd20a48e07e266af3642ef74817b433",
    "create_lot_defaults": "a44de673d8a45dc5235a6772131395cb",
    "place_hold": "bba385d278a27580341a40d3745652c3",
    "place_hold_defaults": "31d54ef8bf0d74a25f3d0245a2f957c8",
    "release_hold": "f63ad465613dc7e0e65d60d0757204d9",
    "release_hold_defaults": "a0d04a0ab6bfdc7fe7fca6a350bafb47",
    "reconcile_hold": "9500b1f83e24b5fd5e7b4357b19c8b5a",
    "reconcile_hold_defaults": "526ba2142886e52e621ef172b9f761b6",
    "all_changes": "c0a8fa06efca7cf5c4681d8e094ac2b8",
}

# Hold ids, derived from the request_id `r1` and from the scrapped component's id `C1`.
HOLD_IDS = {"request": "hold-82f3e9c695dc6b8d1b11818d", "scrap": "scrap-ab861dc170dc2e43224e4527"}

# The `TreeSum` and `ChildSum` of two components.
CHECKSUMS = {"tree": 4500323814626035849, "child": 16819307423789031554}

# The `GraphId`, `Path` and `Stamp` of a component whose ancestors' ids need escapes.
INDEX_ATTRIBUTES = ("V%7C1#4", "V%7C1|M%23%25é|C1", 9)

# The `Dataset` attribute of a catalog entry.
CATALOG_JSON = {
    "dataset": (
        b'{"name":"era5","grid":{"latitude_step":0.25,"longitude_step":0.5,"latitude_origin":0.125,"longitu'
        b'de_origin":0.0625,"decimals":4,"assumed":true},"extent":{"north":60.125,"west":350.0625,"south":5'
        b'0.125,"east":2.0625},"measures":{"tp":{"measure":{"name":"tp","unit":"m","kind":"amount","descrip'
        b'tion":"precipitation","compact_step":0.5,"aliases":["rain"]},"first_month":588,"last_month":599,"'
        b'running_total":true}},"compact":true,"created":1,"revision":2,"dropping":true}'
    ),
    "dataset_defaults": (
        b'{"name":"era5","grid":{"latitude_step":0.25,"longitude_step":0.5,"latitude_origin":0.0,"longitude'
        b'_origin":0.0,"decimals":2,"assumed":false},"extent":{"north":60.0,"west":350.0,"south":50.0,"east'
        b'":2.0},"measures":{"t":{"measure":{"name":"t","unit":"K","kind":"instant","description":"temperat'
        b'ure","compact_step":null,"aliases":[]},"first_month":588,"last_month":599,"running_total":false}}'
        b',"compact":false,"created":0,"revision":0,"dropping":false}'
    ),
}

# The values of a measure's `kind` in the catalog.
MEASURE_KINDS = ["instant", "direction", "amount", "mean", "maximum", "minimum"]

# Encoded blocks, in Base64.
BLOCKS = {
    "float32": (
        "KNPPhAEAcGNvIQMACagEAQWfAgDTEGEDAADHw/8P2AEAAAABIQAAADCCAAAAAAAAADgcBgB6YU6IGZgbA+NjYHwMHIcHAAAAAA"
        "AAAAAAAAAAAAAAAAAAAABgzA2MuYExNwYGAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA35sbHXAMAAAAAAAAAAAAAAAAA"
    ),
    "float32_with_step": (
        "i2FMYQEAcGNvIQMACagEAQWfAgACAADoG2EDAACHAFgJ2AEAAAABIQAAANCDAAAAAAAgADgEAIB6YU6IGZgbA+NjYHwMHO//1A"
        "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAw5gbG3MCYGwMDAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
        "AAAAAAAAAAAAAAAAAMCNufEx1wAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=="
    ),
    "float32_all_provisional": (
        "F5Ln/gEBcGNvIQMACagEAQWfAgDTEGEDAADHw/8P2AEAAAABIQAAADCCAAAAAAAAADgcBgB6YU6IGZgbA+NjYHwMHIcHAAAAAA"
        "AAAAAAAAAAAAAAAAAAAABgzA2MuYExNwYGAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA35sbHXAMAAAAAAAAAAAAAAAAA"
    ),
    "float32_bitmap": (
        "jqGKDQECAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
        "AAAAAAAAAAAAAAAAAAH///cGNvIQMACagEAQWfAgDTEGEDAADHw/8P2AEAAAABIQAAADCCAAAAAAAAADgcBgB6YU6IGZgbA+Nj"
        "YHwMHIcHAAAAAAAAAAAAAAAAAAAAAAAAAABgzA2MuYExNwYGAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA35sbHXAMAAAAAAAAAAA"
        "AAAAAA"
    ),
    "quantized_bitmap": (
        "ihcDvAICAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
        "AAAAAAAAAAAAAAAAAAH///wAkMxLNqf88/iUiw+TMXrwMMcGNvIQMACagEAQOfAgAAEAAAAAAATAAAOLIrPnR3VafmzKtXesut"
        "iQwTYRU1PCuBavoMd8lG9d6kKESkTlPLJlgCh0N4R4OlxhM7ehC35xfO0as4SL4cVu/vHaNAnqzNJMSTHNzXKqr5nUKCo0uEeF"
        "peIhMEZMscFIsi9iB0Hz7nhuDlsiNjV/jo2+R9isF5MYunZfP4AeEC/+oLjGkXVDGnkdH32FyJ9z91yspUe+L0M0TcAyKWflkT"
        "hJhIJtFkkY4MSt1yAKQ0micO3GpiBr2LR/FdgYDLNmiApQUQ0dWWDn9YYQRr3I+pg41Zh3YLURLiElYsIUg6fn11liRzOgEGpy"
        "xYa5vFAfy5IOh0p735gVN8daoG3DZWxWB+BxyG+sAf2DrrCvRTVGfcC/Z78OOQ4wwjJPJaOvFBJT25cv20FnfDCjv2g7q1AYvq"
        "SQmOPfkbaKIdNPNF8heYjqifCrPGiuHPxI1bM9SVs/3snoSNj1knnIGnV+hcrI6SCDy7XTpIKLYcbYnIDhvguxsdEMaDrTn9nL"
        "AHwQoe1sFsAQnF6CNLtSUFhrAatrSwtha3UJg8Vo8CU37Fon2CDg9wwg8JsrHwUkmvm5nUD2Cf6Jrx9q1O6dOTIRvQZTd6eFBT"
        "5JclQsrHju80BLX74m46iQWtw0OEuroCArVS9Z2QCmkBJmE8gtqkPSMXiwNfOViWtamskjCRBOMG3AV3Qstp7doa9cJs597Lo5"
        "oEi79o59yw1PEI327Rg5lN6ITGYO5jgtfmjdr2aI58pNmCq5jET5t6m6sJFI3TiFbaKOed0VvwUd/gzeD579KmO9TmRJLAeQvF"
        "e9SqigeIel7th6UvJVrWoCrZtktIwb4Cdj+yaB8raU+SqvekDRqDVRfLJCfe3R7TdOKDk7IbbKihr2HCgd+B8J1ZEDK6nZc/5d"
        "gVOMXUTqkQm7n6UwZX5ysgcHC/6ckGz3mY0GooP7gXkaozH5lioW6EfRyRp49Uys8ufpv5zDLJkpWunYZ8ACgxyataCfPqj1dH"
        "5tRmzD8AcGNvIQMACagEAQOfAgAANgAA/v///4AeAAAAEAACAAAAARdFFe7//9+hQQkA"
    ),
}
