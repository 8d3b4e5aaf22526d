"""The Prometheus metrics of the read path."""

from prometheus_client import Counter

INDEX_FALLBACKS = Counter("tracegrid_index_fallbacks", "Reads whose index rows or path failed verification", ["read"])

_SNAPSHOT_LOOKUPS = Counter("tracegrid_snapshot_lookups", "GetSubtree responses built for the latest state", ["result"])
SNAPSHOT_HITS, SNAPSHOT_MISSES = _SNAPSHOT_LOOKUPS.labels("hit"), _SNAPSHOT_LOOKUPS.labels("miss")
