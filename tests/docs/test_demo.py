"""`tracegrid demo`."""

import os
import re
import signal
import socket
import subprocess
import sys

from tests.docs.grpcurl import run_script


def test_demo_runs_end_to_end(tmp_path):
    """The demo prints its tour, serves the grpcurl commands in it, and deletes its temporary files on SIGINT."""
    command = [sys.executable, "-m", "tracegrid_cli", "demo", "--weather-port", "0", "--components-port", "0"]
    env = os.environ | {"TMPDIR": str(tmp_path), "TRACEGRID_TLS": "1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as demo:
        try:
            output = ""
            for line in demo.stdout:
                output += line
                if "/ListHolds" in line:
                    break
            results = [run_script(line) for line in output.splitlines() if line.startswith("grpcurl")]
        finally:
            demo.send_signal(signal.SIGINT)
        assert (demo.wait(30), demo.stderr.read()) == (0, "")

    assert "synthetic" in output
    assert re.search(r"^12( +\S+){5} +20 ", output, re.MULTILINE)  # December's normal, from 20 years
    assert "the mean of 720 of its cells" in output
    assert re.search(r"^V1 +vehicle +3 +0 ", output, re.MULTILINE)
    assert re.search(r"^V2 +vehicle +0 +12 ", output, re.MULTILINE)
    supplier_recall = output.partition("--where supplier=Volta")[2]
    assert re.findall(r"^(V\d) +vehicle +(\S+)", supplier_recall, re.MULTILINE) == [
        ("V1", "6"),
        ("V2", "12"),
        ("V3", "2,208"),
    ]
    for result, expected in zip(results, ["41.9-20.8", "C1133", "impurity"], strict=True):
        assert result.returncode == 0
        assert expected in result.stdout
    assert list(tmp_path.iterdir()) == []


def test_demo_reports_port_in_use(cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = cli("demo", "--weather-port", 0, "--components-port", listener.getsockname()[1], ok=False)
    assert "already in use" in result.stderr
