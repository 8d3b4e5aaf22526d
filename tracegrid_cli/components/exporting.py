"""`tracegrid components export`."""

import shutil
import sys
import tempfile
import uuid
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import click

from tracegrid_cli.components.arguments import UTF8_TEXT, open_client
from tracegrid_cli.connection import Connector, connection_options
from tracegrid_cli.terminal import create_progress_bars

OUTPUT_FORMATS = "csv", "tsv", "xlsx", "jsonl"


@click.command("export")
@click.argument("id", type=UTF8_TEXT, required=False)
@click.option(
    "-o", "--output", "output_path", type=click.Path(dir_okay=False, path_type=Path), help="The default is stdout."
)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(OUTPUT_FORMATS, case_sensitive=False),
    help="The default is the extension of --output, or csv.",
)
@connection_options("components")
def export_components(id: str | None, output_path: Path | None, output_format: str | None, connect: Connector) -> None:
    """Write one tree, or every component, to a file that `import` can read."""
    from tracegrid.components.v1.components_pb2 import ExportComponentsRequest
    from tracegrid_cli.components.formats.writer import write_export
    from tracegrid_cli.components.output import format_count

    output_format = output_format or (output_path and output_path.suffix[1:].lower()) or "csv"
    if output_format not in OUTPUT_FORMATS:
        raise click.UsageError(
            f"--output has the unknown extension {output_format!r}: pass --format {'|'.join(OUTPUT_FORMATS)}"
        )
    if output_format == "xlsx" and output_path is None and sys.stdout.isatty():
        raise click.UsageError("--format xlsx requires --output when stdout is a terminal")
    if id == "":
        raise click.UsageError("ID is empty: omit it to export every component")

    with (
        open_client(connect) as client,
        _name_output_in_errors(output_path),
        _open_atomically(output_path) as file,
        create_progress_bars() as progress,
    ):
        progress.add_task("Exporting", total=None)
        messages = client.stub.ExportComponents(ExportComponentsRequest(id=id or ""), **client.options)
        row_count = write_export((row for message in messages for row in message.rows), file, output_format)
    click.echo(f"Exported {format_count(row_count, 'component')}.", err=True)


@contextmanager
def _name_output_in_errors(path: Path | None) -> Generator[None]:
    """An OSError from a write has no file name, and one from an open has the name of the temporary file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OSError(f"cannot write {str(path) if path else 'to stdout'}: {error.strerror or error}") from error


@contextmanager
def _open_atomically(path: Path | None) -> Generator[IO[bytes]]:
    """Yield a temporary file, whose content goes to `path` (or stdout, for None) only if the block succeeds.

    A failed export therefore leaves no partial output, and does not modify an existing file.
    """
    if path is None or (path.exists() and not path.is_file()):  # a stream or a device cannot be replaced by a rename
        with tempfile.TemporaryFile() as buffer, ExitStack() as stack:
            yield buffer
            buffer.seek(0)
            shutil.copyfileobj(buffer, stack.enter_context(path.open("wb")) if path else sys.stdout.buffer)
        return
    path = path.resolve()
    if not path.parent.is_dir():
        raise click.UsageError(f"the directory of --output, {str(path.parent)!r}, does not exist")
    temporary_path = path.with_name(f".tracegrid-{uuid.uuid4().hex}")
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
