"""The Python client. Each method is written once, as a generator of RPCs, for both the sync and the async client."""
