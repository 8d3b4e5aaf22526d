"""`tracegrid components import`."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from common.errors import FailedPrecondition
from tracegrid_cli.components.arguments import open_client
from tracegrid_cli.connection import Connector, connection_options
from tracegrid_cli.terminal import create_progress_bars, escape_control_characters

if TYPE_CHECKING:
    from datetime import tzinfo

    from tracegrid.components.v1 import components_pb2 as pb
    from tracegrid_cli.components.formats.options import ReadOptions

TARGET_MESSAGE_BYTES = 256 * 1024
MAX_PRINTED_PROBLEMS = 1000
COLUMN_HELP = {
    "id": "The component's id. A COLUMN is a name, or a 1-based index.",
    "parent": "The parent's id. For this and the next options, `none` means that there is no such column.",
    "level": "In an indented parts list, the component's level, its outline number, or an indented column.",
    "children": "In JSON, a key that contains nested components. May be repeated.",
    "type": "The component's type.",
    "slot": "The component's slot in its parent.",
    "time": "The time when the component was attached. Give it twice for a date and a time of day.",
    "removal": "The time when the component was removed from the parent. May also be given twice.",
    "lot": "A material lot of the component. May be repeated.",
    "holds": "The component's open holds, as an export writes them.",
}
MAX_COLUMNS_BY_ROLE = {"id": 1, "parent": 1, "level": 1, "type": 1, "slot": 1, "holds": 1, "time": 2, "removal": 2}


def column_options(command: Callable[..., None]) -> Callable[..., None]:
    for role, help_text in reversed(COLUMN_HELP.items()):
        command = click.option(f"--{role}-column", role, multiple=True, metavar="COLUMN", help=help_text)(command)
    return command


def _parse_time_zone(_context: click.Context, _option: click.Parameter, name: str | None) -> tzinfo | None:
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name) if name else None
    except KeyError, ValueError, OSError:
        raise click.BadParameter(f"{name!r} is not a time zone like Europe/Berlin or UTC") from None


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path))
@column_options
@click.option("--level-columns", metavar="A,B,C", help="One column of ids for each level, from the root down.")
@click.option("--fill-down", is_flag=True, help="An empty parent cell means the same parent as in the row above.")
@click.option("--time-zone", callback=_parse_time_zone, metavar="ZONE", help="For times without a UTC offset.")
@click.option("--time-format", metavar="FORMAT", help="Such as '%d/%m/%Y %H:%M', if the times are ambiguous.")
@click.option(
    "--null", "null_texts", multiple=True, metavar="TEXT", help="Text that means an empty cell, such as NULL."
)
@click.option(
    "--literal-ids", is_flag=True, help="Accept ids and lots that a spreadsheet may have altered, such as 1001.0."
)
@click.option("--separator", metavar="TEXT", help="The column separator; \\t is a tab. By default it is detected.")
@click.option("--encoding", default="utf-8-sig", metavar="NAME", help="Such as cp1252. The default is UTF-8.")
@click.option("--sheet", metavar="NAME", help="The sheet to read, in a workbook with several parts lists.")
@click.option("--create-missing-parents", is_flag=True, help="Create missing parents, as roots with no type.")
@click.option("--update", is_flag=True, help="Apply the differences to stored components, but never undo rework.")
@click.option("--dry-run", is_flag=True, help="Validate and count, but write nothing.")
@connection_options("components")
def import_components(
    file: Path,
    level_columns: str | None,
    fill_down: bool,
    time_zone: tzinfo | None,
    time_format: str | None,
    null_texts: tuple[str, ...],
    literal_ids: bool,
    separator: str | None,
    encoding: str,
    sheet: str | None,
    create_missing_parents: bool,
    update: bool,
    dry_run: bool,
    connect: Connector,
    **columns: tuple[str, ...],
) -> None:
    """Import the components in a CSV, TSV, XLSX, JSON or JSON Lines file.

    Columns with common names are detected, and the others become attributes. Nothing is written unless every row is
    valid. A stored component is modified only with --update. To complete an interrupted import, run it again.
    """
    from tracegrid_cli.components.formats.options import ReadOptions

    for role, max_count in MAX_COLUMNS_BY_ROLE.items():
        if len(columns[role]) > max_count:
            raise click.UsageError(f"--{role}-column is given {'twice' if max_count == 1 else 'more than twice'}")
    if level_columns is not None:
        columns |= _split_level_columns(level_columns, columns["id"])
    if separator in ('"', "\r", "\n"):
        raise click.UsageError(f"--separator cannot be {separator!r}")
    separator = separator and separator.replace("\\t", "\t")
    options = ReadOptions(
        columns, separator, encoding, sheet, time_zone, time_format, null_texts, fill_down, literal_ids
    )
    path = Path("/dev/stdin") if file == Path("-") else file
    response = _import_file(
        path, options, connect, create_missing_parents=create_missing_parents, update=update, dry_run=dry_run
    )

    click.echo(_format_counts(response, update=update, dry_run=dry_run))
    if response.HasField("summary"):
        click.echo(escape_control_characters(_format_summary(response.summary)))
    if response.differing:
        hint = "" if update else ". To apply the file's corrections, pass --update"
        raise FailedPrecondition(f"the components listed above are stored differently, and were not modified{hint}")


def _split_level_columns(level_columns: str, id_selectors: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Return the selectors of the roles "ancestor" and "id". The id is the lowest level."""
    selectors = [name.strip() for name in level_columns.split(",")]
    selectors += [selector for selector in id_selectors if selector != selectors[-1]]
    if len(selectors) < 2 or "" in selectors:
        raise click.UsageError(f"--level-columns is {level_columns!r}, but needs at least two columns, such as A,B")
    return {"ancestor": tuple(selectors[:-1]), "id": (selectors[-1],)}


def _format_counts(response: pb.ImportComponentsResponse, *, update: bool, dry_run: bool) -> str:
    from tracegrid_cli.components.output import format_count

    auxiliary = "would be " if dry_run else ""
    updated_text = f"{response.updated:,} {auxiliary}updated, " if update or response.updated else ""
    return (
        f"{format_count(response.total, 'component')}: {response.created:,} {auxiliary}created, {updated_text}"
        f"{response.skipped:,} already stored, {response.differing:,} stored differently."
    )


def _format_summary(summary: pb.ImportSummary) -> str:
    from tracegrid_cli.components.output import format_count

    root_ids = [*summary.root_ids, *(["…"] if summary.root_count > len(summary.root_ids) else [])]
    optional_counts = {
        "ended link": summary.ended_link_count,
        "held component": summary.held_count,
        "duplicate row": summary.duplicate_row_count,
    }
    phrases = [
        format_count(summary.root_count, "root") + (f" ({', '.join(root_ids)})" if root_ids else ""),
        f"depth {summary.depth}",
        format_count(summary.link_count, "link"),
        format_count(summary.lot_count, "lot"),
        *(format_count(count, noun) for noun, count in optional_counts.items() if count),
    ]
    return f"Structure: {', '.join(phrases)}."


def _import_file(
    path: Path, options: ReadOptions, connect: Connector, **request_flags: Any
) -> pb.ImportComponentsResponse:
    """Stream the rows of `path` to the server, print the problems that it reports, and return the last response.

    The file is parsed completely before the first row is sent, so a parse error causes no work on the server.
    """
    from tracegrid.components.v1 import components_pb2 as pb
    from tracegrid_cli.components.formats.buffering import buffer_on_disk
    from tracegrid_cli.components.formats.reader import open_parts_list
    from tracegrid_cli.components.output import format_problem

    response, problem_count = pb.ImportComponentsResponse(), 0
    with create_progress_bars() as progress, ExitStack() as stack:
        task_id = progress.add_task("Reading", total=None)
        with open_parts_list(path, options) as parts_list:
            print(escape_control_characters(f"Columns: {parts_list.columns}"), file=sys.stderr)
            requests = stack.enter_context(
                buffer_on_disk(pb.ImportComponentsRequest, _build_requests(parts_list.rows, request_flags))
            )
        del parts_list  # frees a workbook, which is loaded into memory
        progress.update(task_id, description="Validating")
        client = stack.enter_context(open_client(connect))
        for response in client.stub.ImportComponents(iter(requests), **client.options):
            for problem in response.problems:
                problem_count += 1
                if problem_count <= MAX_PRINTED_PROBLEMS:
                    print(format_problem(problem), file=sys.stderr)
                elif problem_count == MAX_PRINTED_PROBLEMS + 1:
                    print(f"Only the first {MAX_PRINTED_PROBLEMS:,} problems are shown.", file=sys.stderr)
            if processed_count := response.created + response.skipped + response.differing:
                progress.update(task_id, description="Importing", total=response.total, completed=processed_count)
    return response


def _build_requests(rows: Iterable[pb.Row], request_flags: dict[str, Any]) -> Iterator[pb.ImportComponentsRequest]:
    """Batch `rows` into messages of about TARGET_MESSAGE_BYTES. Only the first message has `request_flags`."""
    from tracegrid.components.v1.components_pb2 import ImportComponentsRequest

    request, size_bytes = ImportComponentsRequest(**request_flags), 0
    for row in rows:
        if size_bytes > TARGET_MESSAGE_BYTES:
            yield request
            request, size_bytes = ImportComponentsRequest(), 0
        request.rows.append(row)
        size_bytes += row.ByteSize()
    yield request
