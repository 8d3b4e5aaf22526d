"""The console examples of docs/components.md, run against a server."""

import re
from pathlib import Path

from tests.docs.grpcurl import run_script
from tests.support.servers import ServerProcess

WALKTHROUGH_PATH = Path(__file__).parents[2] / "docs" / "components.md"


def parse_examples():
    """Yield each command with its documented output lines. A command continues until its single quotes are balanced."""
    for block in re.findall(r"```console\n(.*?)```", WALKTHROUGH_PATH.read_text(encoding="utf-8"), re.DOTALL):
        for example in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *expected_lines = example.splitlines()
            while command.count("'") % 2:
                command += "\n" + expected_lines.pop(0)
            yield command, expected_lines


def test_walkthrough_output_matches_docs(sqlite_location):
    commands, expected_outputs = zip(*parse_examples(), strict=True)
    with ServerProcess("components", sqlite_location) as server:
        script = "".join(f'{command}\necho "@@$?@@"\n' for command in commands)
        script_output = run_script(script.replace("127.0.0.1:50052", server.address)).stdout
    results = re.findall(r"(.*?)@@(\d+)@@", script_output, re.DOTALL)
    assert len(results) == len(commands) > 10
    for expected_lines, (output, exit_code) in zip(expected_outputs, results, strict=True):
        expects_error = any(re.search("cannot be|must not ship", line) for line in expected_lines)
        assert (exit_code != "0") == expects_error, output
        for line in expected_lines:
            assert line.strip() in output


def test_client_example_runs_twice(sqlite_location):
    """Each write of the example has a fixed `request_id`, so the second run is a retry."""
    text = WALKTHROUGH_PATH.with_name("component-client.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    with ServerProcess("components", sqlite_location) as server:
        for _ in range(2):
            exec(code.replace("127.0.0.1:50052", server.address), variables := {})
            assert (variables["may_ship"], variables["root_ids"]) == (True, {"M9"})
