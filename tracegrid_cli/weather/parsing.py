"""Parses coordinates, areas and dates from the command line."""

import re
from collections.abc import Sequence
from datetime import date

import click

from tracegrid.client.parsing import parse_day_range

COORDINATE_PATTERN = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]\d+)?)\s*°?\s*([NSEW]?)(?:[\s,;]+|$)", re.IGNORECASE)


def make_choice(*choices: str) -> click.Choice[str]:
    return click.Choice(choices, case_sensitive=False)


def parse_date_range(text: str, option_name: str) -> tuple[date, date]:
    """Return the first and the last day of `text`, which is a year, a month or a day."""
    try:
        return parse_day_range(text)
    except ValueError:
        raise click.UsageError(
            f"{option_name} takes a date such as 2019-12-31, 2019-12 or 2019, not {text!r}"
        ) from None


def parse_area(_context: click.Context, _option: click.Parameter, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        north, west, south, east = map(float, text.replace("/", ",").split(","))
    except ValueError:
        raise click.BadParameter(f"expected four numbers, N,W,S,E, such as 58,-10,50,2, not {text!r}") from None
    return [north, west, south, east]


def parse_points(arguments: Sequence[str]) -> list[tuple[float, float]]:
    """Parse (latitude, longitude) pairs such as `-33.9 18.4`, `-33.9,18.4` and `33.9°S 18.4°E`."""
    _reject_unknown_options(arguments)
    text = " ".join(arguments).replace("\N{MINUS SIGN}", "-").strip()
    coordinates: list[float] = []
    offset = 0
    while offset < len(text):
        match = COORDINATE_PATTERN.match(text, offset)
        axis, positive_suffix, negative_suffix = (
            ("longitude", "E", "W") if len(coordinates) % 2 else ("latitude", "N", "S")
        )
        suffix = match[2].upper() if match else ""
        if not match or (suffix and (suffix not in (positive_suffix, negative_suffix) or match[1].startswith("-"))):
            token = text[offset:].split()[0]
            raise click.UsageError(f"{token!r} is not a {axis} in degrees, such as -33.9 or 33.9{negative_suffix}")
        coordinates.append(-float(match[1]) if suffix == negative_suffix else float(match[1]))
        offset = match.end()
    if not coordinates or len(coordinates) % 2:
        raise click.UsageError("pass a latitude and a longitude for each point, such as: -33.9 18.4")
    # With decimal commas, the single point `41,9 20,8` would otherwise be parsed as two points.
    if len(coordinates) > 2 and all(re.fullmatch(r"[+-]?\d+,\d+[,;]?", token) for token in text.split()):
        raise click.UsageError("a comma here could be a decimal mark: write 41.9 20.8 for one point, 41 9 20 8 for two")
    return list(zip(coordinates[::2], coordinates[1::2], strict=True))


def _reject_unknown_options(arguments: Sequence[str]) -> None:
    """Raise the error that click would raise without `ignore_unknown_options`."""
    for argument in arguments:
        if re.match(r"--|-[A-Za-z]", argument):
            context = click.get_current_context()
            known_flags = [flag for parameter in context.command.params for flag in parameter.opts]
            raise click.NoSuchOption(argument.partition("=")[0], possibilities=known_flags, ctx=context)
