"""Log lines and the CLI's error messages are bounded."""

import json
import subprocess
import sys

from tests.support.cli import invoke_cli

LOGGING_PROGRAM = """
import logging, structlog
from common.logs import configure_logs

configure_logs()
text = "start" + "x" * 1_000_000 + "end"
structlog.get_logger().error("call failed", cause=text, exc_info=ValueError(text))
logging.getLogger("library").error(text)
"""


def test_log_fields_are_truncated():
    log = subprocess.run([sys.executable, "-c", LOGGING_PROGRAM], capture_output=True, check=True).stderr
    own_event, library_event = map(json.loads, log.splitlines())
    assert len(log) < 25_000
    for text in (own_event["cause"], own_event["exception"].removeprefix("ValueError: "), library_event["event"]):
        assert text.startswith("start")
        assert text.endswith("end")


def test_cli_error_is_truncated(sqlite_location):
    output = invoke_cli("weather", "drop", "era5", "--yes", "--store", sqlite_location + "x" * 100_000, ok=False).output
    assert "characters omitted" in output
    assert len(output) < 10_000
