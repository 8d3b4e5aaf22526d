"""An LRU cache bounded in bytes. Entries are never invalidated, so callers version their keys or validate values."""

from collections.abc import Hashable
from operator import itemgetter
from typing import Any

import cachetools

from common.metrics import CACHE_LOOKUPS

ENTRY_OVERHEAD_BYTES = 400  # the key, the LRU list node and the object headers
MAX_ENTRY_FRACTION = 0.75  # of `max_bytes`, so that one entry does not evict all the others

_HITS, _MISSES = CACHE_LOOKUPS.labels("hit"), CACHE_LOOKUPS.labels("miss")


class Cache[K: Hashable, V]:
    """Evicts the least recently used entries above `max_bytes`, and any entry older than `ttl_seconds`."""

    def __init__(self, max_bytes: int, ttl_seconds: float | None = None) -> None:
        self.max_bytes = max_bytes
        self._entries: cachetools.Cache[K, tuple[V, int]] = (
            cachetools.LRUCache(max_bytes, itemgetter(1))
            if ttl_seconds is None
            else cachetools.TTLCache(max_bytes, ttl_seconds, getsizeof=itemgetter(1))
        )

    def get(self, key: K) -> V | None:
        if not self.max_bytes:
            return None
        try:
            value, _ = self._entries[key]
        except KeyError:
            _MISSES.inc()
            return None
        _HITS.inc()
        return value

    def put(self, key: K, value: V, size_bytes: int) -> None:
        size_bytes += ENTRY_OVERHEAD_BYTES
        if size_bytes <= self.max_bytes * MAX_ENTRY_FRACTION:
            self._entries[key] = value, size_bytes
        else:
            self._entries.pop(key, None)  # a mutable value may have grown since it was stored


type SharedCache = Cache[Hashable, Any]
"""A server's only cache. Each user accesses it through a CacheNamespace."""


class CacheNamespace[K: Hashable, V]:
    """A typed key space in a SharedCache. All namespaces have one byte budget and one LRU order."""

    def __init__(self, cache: SharedCache) -> None:
        self._cache = cache

    def get(self, key: K) -> V | None:
        return self._cache.get((self, key))

    def put(self, key: K, value: V, size_bytes: int) -> None:
        self._cache.put((self, key), value, size_bytes)
