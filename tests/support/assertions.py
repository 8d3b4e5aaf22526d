"""Assertions that several test suites share."""

from contextlib import contextmanager

import grpc
import pytest

from tracegrid import get_error_details


@contextmanager
def assert_rpc_error(status_name, *expected_substrings, reason=None, ids=None):
    """Assert that the block raises an RpcError with `status_name`, whose details contain every expected substring."""
    with pytest.raises(grpc.RpcError) as raised:
        yield
    details = raised.value.details()
    assert raised.value.code().name == status_name, details
    for substring in expected_substrings:
        assert substring in details, f"{substring!r} is not in {details!r}"
    error_details = get_error_details(raised.value)
    assert reason is None or error_details.reason == reason, error_details
    assert ids is None or error_details.ids == ids, error_details
