"""Each invocation imports only what it needs."""

import subprocess
import sys

import pytest

from tracegrid_cli.components import components_group
from tracegrid_cli.weather import weather_group


def get_imported_modules(*arguments):
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import tracegrid_cli.main as cli; cli.main()"
    )
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    return set(result.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("group", [components_group, weather_group])
def test_references_match_command_names(group):
    assert [command.name for command in group.commands.values()] == list(group.commands)


@pytest.mark.parametrize("arguments", [(), ("components",), ("weather",)])
def test_help_imports_no_large_library(arguments):
    assert get_imported_modules(*arguments, "--help") & {"click", "numpy", "grpc", "google.protobuf"} == {"click"}


def test_command_imports_no_other_command():
    modules = get_imported_modules("components", "show", "--help")
    assert "tracegrid_cli.components.queries" in modules
    assert not modules & {"tracegrid_cli.components.importing", "tracegrid_cli.weather.queries"}
