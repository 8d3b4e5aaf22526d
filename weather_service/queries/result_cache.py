"""Caching of encoded results. Cache keys contain the dataset's revision, so a load needs no invalidation."""

from collections.abc import Hashable
from typing import Any

from common.cache import Cache
from weather_service.domain import limits
from weather_service.queries.responses import Chunk

CACHE_TTL_SECONDS = 60  # bounds staleness after a load that crashed without increasing the revision
OBJECT_OVERHEAD_BYTES = 64  # Python's memory overhead for each cached chunk and entry

type ResultCache = Cache[Hashable, Any]


class CacheWriter:
    """Collects the chunks of one result as they are sent, unless they exceed MAX_CACHED_RESULT_BYTES."""

    def __init__(self, cache: ResultCache, cache_key: Hashable) -> None:
        self._cache, self._cache_key = cache, cache_key
        self._max_bytes = min(cache.max_bytes, limits.MAX_CACHED_RESULT_BYTES)
        self._chunks: list[Chunk] = []
        self._size_bytes = 0

    def add_chunk(self, chunk: Chunk) -> None:
        if not chunk:
            return
        self._size_bytes += sum(map(len, chunk)) + (1 + len(chunk)) * OBJECT_OVERHEAD_BYTES
        if self._size_bytes <= self._max_bytes:
            self._chunks.append(chunk)

    def commit_chunks(self) -> None:
        if self._size_bytes <= self._max_bytes:
            self._cache.put(self._cache_key, self._chunks, self._size_bytes)
