"""The RPCs in `v1-extended/calls.jsonl`, with the responses that commit d297bdf gave while it wrote that store."""

import json
from typing import NamedTuple

from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message_factory import GetMessageClass

from tests.compatibility.stores import EXTENDED_FIXTURE_DIRECTORY
from tracegrid.components.v1 import components_pb2
from tracegrid.weather.v1 import weather_pb2

_COMPONENT_METHODS = components_pb2.DESCRIPTOR.services_by_name["ComponentService"].methods_by_name
_WEATHER_METHODS = weather_pb2.DESCRIPTOR.services_by_name["WeatherService"].methods_by_name
_METHODS = {**_COMPONENT_METHODS, **_WEATHER_METHODS}
_ADDED_FIELDS = {
    "first_time",
    "last_time",
    "last_final_time",
    "gaps",
    "gap_count",
    "time_zone",
    "missing_hours",
    "expected_hours",
    "released",
    "summary",
}
"""Response fields that the protos gained after the calls were recorded."""
_UPDATE_TIME = "2026-03-02T10:00:00Z"
"""The event time of the only update that changes a value."""


class RecordedCall(NamedTuple):
    """`request` and `responses` are in the protobuf JSON mapping. A unary RPC has one response."""

    group: str
    rpc: str
    request: dict
    responses: list[dict]


def load_calls(group):
    """Return the calls of `group`, in the order in which they were recorded."""
    lines = (EXTENDED_FIXTURE_DIRECTORY / "calls.jsonl").read_text().splitlines()
    calls = [call for line in lines if (call := RecordedCall(**json.loads(line))).group == group]
    assert calls, f"calls.jsonl has no call with group {group!r}"
    return calls


async def send_request(client, call):
    """Send the request of `call`, and return the responses in the same form as `call.responses`."""
    method = _METHODS[call.rpc]
    request = ParseDict(call.request, GetMessageClass(method.input_type)())
    rpc = getattr(client.stub, call.rpc)(iter([request]) if method.client_streaming else request)
    responses = [response async for response in rpc] if method.server_streaming else [await rpc]
    return [MessageToDict(response, preserving_proto_field_name=True) for response in responses]


async def assert_responses_match(client, group):
    """Assert that each call of `group` gives its recorded responses."""
    for call in load_calls(group):
        responses = _remove_fields(await send_request(client, call), _ADDED_FIELDS)
        if call.rpc == "ListDatasets":
            _remove_added_aliases(responses[0], call.responses[0])
        if call.rpc == "ExportComponents":
            _remove_added_row_fields(responses)
        if call.rpc == "ListHistory":
            assert {event.pop("id") for event in responses[0]["events"]} == {call.request["id"]}
        # That commit returned the current types and attributes under `as_of`.
        ignored = {"type", "attributes"} if call.request.get("as_of", _UPDATE_TIME) < _UPDATE_TIME else set()
        assert _remove_fields(responses, ignored) == _remove_fields(call.responses, ignored), (
            f"{call.rpc} with the request {call.request}"
        )


def _remove_fields(value, names):
    if isinstance(value, dict):
        return {name: _remove_fields(field, names) for name, field in value.items() if name not in names}
    return [_remove_fields(element, names) for element in value] if isinstance(value, list) else value


def _remove_added_row_fields(responses):
    """That commit exported neither holds nor the creation time of an unattached component."""
    for response in responses:
        for row in response["rows"]:
            row.pop("holds", None)
            if "parent_id" not in row:
                row.pop("occurred_at", None)


def _remove_added_aliases(response, recorded_response):
    for dataset, recorded_dataset in zip(response["datasets"], recorded_response["datasets"], strict=True):
        for measure, recorded in zip(dataset["measures"], recorded_dataset["measures"], strict=True):
            measure["aliases"] = [alias for alias in measure["aliases"] if alias in recorded["aliases"]]
