"""Prometheus metrics that both services share. A service declares its own metrics in the module that updates them."""

from prometheus_client import Counter, Histogram

CALL_DURATION = Histogram(
    "tracegrid_call_seconds",
    "Duration of completed calls",
    ["method", "status"],
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30),
)
STORE_REQUESTS = Counter("tracegrid_store_requests", "Requests sent to the store", ["action"])
STORE_RETRIES = Counter("tracegrid_store_retries", "Store requests that were retried", ["cause"])
CONSUMED_CAPACITY = Counter("tracegrid_store_capacity_units", "Capacity that DynamoDB reported as consumed", ["kind"])
CACHE_LOOKUPS = Counter("tracegrid_cache_lookups", "Cache lookups", ["result"])
