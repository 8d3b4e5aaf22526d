"""`components create`, `update`, `assemble`, `remove`, `replace` and `lot`."""

import json
import shlex

import pytest

from common.errors import Unavailable
from component_service.servicer import ComponentServicer


@pytest.fixture
def run_line(run_components):
    """A function that runs one command line. The pack P contains the module M1 with the cell C1. M2 is a spare."""

    def run_command_line(line, ok=True):
        return run_components(*shlex.split(line), ok=ok)

    run_command_line("create P M2")
    run_command_line("create M1 --type module --parent P --slot front --at 2026-03-01T00:00Z")
    run_command_line("create C1 --parent M1 --set grade=A --set note=a=b --at 2026-03-01T00:00Z")
    return run_command_line


@pytest.fixture
def get_component(run_line):
    return lambda arguments: json.loads(run_line(f"show {arguments} --json").stdout)


def test_create_sets_fields(get_component):
    assert get_component("M1").items() >= {"type": "module", "parent_id": "P", "slot": "front"}.items()
    assert get_component("C1")["attributes"] == {"grade": "A", "note": "a=b"}


def test_update_is_dated(run_line, get_component):
    run_line("update C1 --type cell --set grade=B --unset note --occurred-at 2026-04-01T00:00Z --reason retest")
    assert get_component("C1").items() >= {"type": "cell", "attributes": {"grade": "B"}}.items()
    assert get_component("C1 --as-of 2026-03-15")["attributes"]["grade"] == "A"
    assert "retest" in run_line("history C1").stdout


def test_update_rejects_stale_etag(run_line, get_component):
    line = f"update C1 --set grade=B --etag {get_component('C1')['etag']}"
    run_line(line)
    assert "etag" in run_line(line, ok=False).stderr


def test_assemble_pairs_slots_with_ids(run_line, get_component):
    run_line("create A B")
    assert run_line("assemble M2 B A --slot 1 --slot 2").stdout == "Attached 2 components to M2.\n"
    assert (get_component("A")["slot"], get_component("B")["slot"]) == ("2", "1")


@pytest.mark.parametrize("line", ["assemble P M2", "replace M1 M2"])
def test_override_hold_attaches_held_component(run_line, get_component, line):
    run_line("hold M2 --reason dented")
    run_line(line, ok=False)
    run_line(f"{line} --override-hold --reason quarantine")
    assert get_component("M2")["parent_id"] == "P"


@pytest.mark.parametrize("line", ["remove M1", "replace M1 M2"])
@pytest.mark.parametrize(("option", "expected_parent"), [("", "P"), ("--void", "")])
def test_void_erases_past_link(run_line, get_component, line, option, expected_parent):
    run_line(f"{line} {option} --parent P")
    assert get_component("M1 --as-of 2026-03-15")["parent_id"] == expected_parent


@pytest.mark.parametrize("line", ["remove M1", "replace M1 M2"])
def test_wrong_parent_is_rejected(run_line, line):
    assert "'C1'" in run_line(f"{line} --parent C1", ok=False).stderr


@pytest.mark.parametrize(
    ("line", "expected_count"), [("remove M1", 1), ("replace M1 M2", 1), ("remove M1 --include-descendants", 2)]
)
def test_scrap_holds_component(run_line, get_component, line, expected_count):
    assert "Scrapped M1" in run_line(f"{line} --scrap").stdout
    assert get_component("M1")["held_below"] == expected_count


def test_request_id_makes_retry_idempotent(run_line):
    outputs = [run_line("replace M1 M2 --request-id rework-1").stdout for _ in range(2)]
    assert outputs == ["Replaced M1 with M2 in P.\n"] * 2


def test_unavailable_write_names_request_id(run_line, monkeypatch):
    request_ids = []

    async def fail_remove(self, request):
        request_ids.append(request.request_id)
        raise Unavailable("the store is unreachable")

    monkeypatch.setattr(ComponentServicer, "remove", fail_remove)
    assert run_line("remove M1", ok=False).stderr.endswith(f"pass --request-id {request_ids[0]}\n")


def test_lot_void_removes_membership_and_source(run_line):
    run_line("lot K1 C1 M1 --made-from N1 --made-from N2")
    run_line("lot K1 M1 --made-from N2 --void")
    assert (
        json.loads(run_line("lots K1 --json").stdout).items() >= {"component_count": "1", "made_from": ["N1"]}.items()
    )


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("create X --set grade", "is not NAME=VALUE"),
        ("create X --set grade=A --set grade=B", "both 'A' and 'B'"),
        ("assemble P A B --slot 1", "one --slot for each"),
        ("assemble P", "pass component ids"),
        ("update C1", "at least one of"),
        ("update C1 M1 --type x --etag 1", "applies to one component"),
        ("lot K1 --void", "--void requires"),
        ("remove M1 --at yesterday", "not a time like"),
    ],
)
def test_invalid_arguments_are_rejected(run_components, line, expected_message):
    assert expected_message in run_components(*line.split(), ok=False).stderr


def test_assemble_reports_voided_link(run_line, get_component):
    run_line("remove M1 --void --at 2026-03-03T00:00Z")
    result = run_line("assemble P M1 M2 --slot front --slot rear --at 2026-03-02T00:00Z", ok=False)
    assert result.stdout == "Attached M2 to P.\n"
    assert "did not attach 'M1' to 'P'" in result.stderr
    assert "no effect" in run_line("history M1").stdout
    run_line("assemble P M1 --slot front --at 2026-03-02T00:00Z --reason 'voided in error'")
    assert get_component("M1")["parent_id"] == "P"


def test_lot_reports_superseded_void(run_line, get_component):
    run_line("lot L C1 --made-from ore")
    result = run_line("lot L C1 --made-from ore --void --at 2026-03-02T00:00Z", ok=False)
    assert not result.stdout
    assert "no effect on 'C1', 'ore'" in result.stderr
    assert get_component("C1")["lots"] == ["L"]
