"""The root command, which converts each expected error to one message and a non-zero exit code."""

import atexit
import gc
import io
import os
import sys
from typing import Any

import click

from common.errors import TracegridError, truncate_text
from tracegrid_cli.components import components_group
from tracegrid_cli.demo import run_demo
from tracegrid_cli.health import check_health
from tracegrid_cli.serve import run_service
from tracegrid_cli.stores import run_copy, run_init
from tracegrid_cli.terminal import escape_control_characters
from tracegrid_cli.weather import weather_group

MAX_ERROR_CHARACTERS = 8000


class RootGroup(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # click exits without a message, which is correct for `| head`
        except (TracegridError, OSError) as error:
            lines = truncate_text(str(error), MAX_ERROR_CHARACTERS).split("\n")
            raise click.ClickException("\n".join(map(escape_control_characters, lines))) from error


tracegrid = RootGroup(
    "tracegrid",
    commands=[run_demo, run_init, run_copy, run_service, check_health, weather_group, components_group],
    help="Weather history and component genealogy, over gRPC. Settings can also be TRACEGRID_* environment variables.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
click.version_option(package_name="tracegrid")(tracegrid)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # otherwise gRPC's C core logs errors that the command also reports
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # importing numpy otherwise starts a spinning thread per core
    atexit.register(gc.freeze)  # skips the interpreter's final collections, a sixth of a short command's time
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for text that the locale cannot encode
    tracegrid(sys.argv[1:], prog_name="tracegrid")
