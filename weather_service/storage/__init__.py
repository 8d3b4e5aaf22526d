"""The catalog and the blocks: their encoding, reads and deletion."""
