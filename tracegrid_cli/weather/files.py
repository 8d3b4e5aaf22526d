"""The `--output` file of the query commands."""

import sys
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TextIO

import click

IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def make_output_option[F: Callable[..., Any]](help_text: str) -> Callable[[F], F]:
    path_type = click.Path(dir_okay=False, writable=True, path_type=Path)
    return click.option("--output", "-o", "output_path", type=path_type, help=help_text)


def infer_format(output_path: Path | None, formats: Container[str]) -> str:
    suffix = output_path.suffix.lower().removeprefix(".") if output_path else ""
    return suffix if suffix in formats else "table"


def open_text_output(output_path: Path | None) -> AbstractContextManager[TextIO]:
    return output_path.open("w", encoding="utf-8", newline="") if output_path else nullcontext(sys.stdout)


def require_extra(extra_name: str, module_name: str) -> None:
    if find_spec(module_name) is None:
        raise click.ClickException(
            f"this output requires the {extra_name} extra, for {module_name}: pip install 'tracegrid[{extra_name}]'"
        )


def resolve_image_path(output_path: Path | None, default_stem: str) -> Path:
    """Validate `output_path`, and that matplotlib is installed. The default path never names an existing file."""
    if output_path and output_path.suffix.lower() not in IMAGE_SUFFIXES:
        raise click.UsageError(f"--output must end in one of {', '.join(IMAGE_SUFFIXES)}, but is {str(output_path)!r}")
    require_extra("plot", "matplotlib")
    path, sequence_number = Path(f"{default_stem}.png"), 1
    while not output_path and path.exists():
        sequence_number += 1
        path = Path(f"{default_stem}-{sequence_number}.png")
    return output_path or path
