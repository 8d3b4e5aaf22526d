"""`components check-shipment`, and the replay of a released hold."""

import json

import pytest

from tests.support.cli import invoke_cli


@pytest.fixture
def run_command(sqlite_location, tmp_path):
    def run_components_command(*arguments, ok=True):
        return invoke_cli("components", *arguments, "--store", sqlite_location, ok=ok)

    (tmp_path / "parts.csv").write_text("id,type,parent_id\nM1,module,\nC1,cell,M1\n")
    run_components_command("import", tmp_path / "parts.csv")
    return run_components_command


def test_exit_code_reflects_blockers(run_command):
    assert run_command("check-shipment", "M1", "--require", "module", "cell", 1).stdout == "M1 may ship.\n"
    result = run_command("check-shipment", "M1", "--require", "module", "cell", 2, "--json", ok=False)
    assert [blocker["kind"] for blocker in json.loads(result.stdout)["blockers"]] == ["BLOCKER_KIND_INCOMPLETE"]
    run_command("hold", "C1", "--reason", "swelling\x1b[2J")
    output = run_command("check-shipment", "M1", ok=False).stdout
    assert "'C1' is held: swelling" in output
    assert "\x1b" not in output


def test_replay_of_released_hold_fails(run_command):
    hold_arguments = "hold", "C1", "--reason", "swelling", "--request-id", "hold-1"
    run_command("release", run_command(*hold_arguments).stdout.strip())
    result = run_command(*hold_arguments, ok=False)
    assert (result.stdout, "was released" in result.stderr) == ("", True)
