"""The namespaces of a cache share one byte budget."""

import pytest

from common.cache import Cache, CacheNamespace

MAX_BYTES = 100_000


@pytest.fixture
def namespaces():
    cache = Cache(MAX_BYTES)
    return CacheNamespace(cache), CacheNamespace(cache)


def test_namespaces_have_separate_keys(namespaces):
    for index, namespace in enumerate(namespaces):
        namespace.put("key", index, 1)
    assert [namespace.get("key") for namespace in namespaces] == [0, 1]


def test_large_entry_evicts_other_namespace(namespaces):
    for namespace in namespaces:
        namespace.put("key", "value", MAX_BYTES * 2 // 3)
    assert [namespace.get("key") for namespace in namespaces] == [None, "value"]


def test_value_that_grows_past_budget_is_evicted():
    cache = Cache(MAX_BYTES)
    for size_bytes in (1, MAX_BYTES):
        cache.put("key", "value", size_bytes)
    assert cache.get("key") is None
