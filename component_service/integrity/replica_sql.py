"""The schema of the replica, and the statements that run once for each component."""

from component_service.domain.ledger_keys import EntryKind

# `components.record` is NULL for an id that a link or the ledger refers to, but that has no record.
# Its `flags` are never cleared. `holds.has_owner` marks a scrap hold that is in its own component's record.
SCHEMA = """
    CREATE TABLE components (
        number INTEGER PRIMARY KEY, id TEXT UNIQUE, parent_id TEXT, flags INTEGER DEFAULT 0, record BLOB
    );
    CREATE INDEX components_by_parent ON components (parent_id) WHERE parent_id IS NOT NULL;
    CREATE TABLE holds (id TEXT PRIMARY KEY, lot_id TEXT, has_owner INTEGER) WITHOUT ROWID;
    CREATE TABLE lots (id TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE requests (id TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE snapshots (id TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE entries (subject TEXT, key TEXT, clock INTEGER, body BLOB, UNIQUE (subject, key));
    CREATE TABLE parent_references (number INTEGER, reference BLOB, PRIMARY KEY (number, reference)) WITHOUT ROWID;
    CREATE TABLE list_references (id TEXT, kind TEXT, subject TEXT, PRIMARY KEY (id, kind, subject)) WITHOUT ROWID;
"""
UPSERT_RECORD = """
    INSERT INTO components (id, parent_id, record) VALUES (?1, ?2, ?3)
    ON CONFLICT DO UPDATE SET parent_id = ?2, record = ?3
"""
UPSERT_FLAGS = "INSERT INTO components (id, flags) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET flags = flags | ?2"
INSERT_REFERENCE = "REPLACE INTO parent_references VALUES ((SELECT number FROM components WHERE id = ?), ?)"
SELECT_SUMMARIES = f"""
    SELECT id, record, flags, '[' || coalesce(group_concat(reference), '') || ']', (
        SELECT json_group_array(subject) FROM list_references
        WHERE id = components.id AND kind = '{EntryKind.COMPONENT_LIST}'
    )
    FROM components LEFT JOIN parent_references USING (number) WHERE number BETWEEN ? AND ? GROUP BY number
"""
