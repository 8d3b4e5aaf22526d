"""Prints results as Markdown tables."""

import statistics


def format_cell(value):
    """Format a float with about three significant digits and at most two decimals. None is an empty cell."""
    if value is None or isinstance(value, str):
        return value or ""
    decimal_count = 0 if isinstance(value, int) or value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{decimal_count}f}"


def print_table(headers, rows):
    """Print a table after an empty line. A column that has a number is right-aligned."""
    rows = list(rows)
    alignments = [
        "--:" if any(isinstance(value, int | float) for value in column) else "---"
        for column in zip(headers, *rows, strict=True)
    ]
    print()
    for row in (headers, alignments, *rows):
        print("|", " | ".join(map(format_cell, row)), "|")


def print_columns(title_header, columns):
    """Print a table that was measured column by column. `columns` is {header: {row title: value}}."""
    titles = dict.fromkeys(title for column in columns.values() for title in column)
    print_table(
        [title_header, *columns], ([title, *(column.get(title) for column in columns.values())] for title in titles)
    )


def print_comparison(title_header, peer_name, results):
    """`results` is {title: CPU ms of (the peer, Tracegrid with the cache off, Tracegrid with its defaults)}.

    A ratio is the peer's CPU time over Tracegrid's, so Tracegrid loses where it is below 1.
    """
    ratios = {title: [peer_ms / cpu_ms for cpu_ms in own_ms] for title, (peer_ms, *own_ms) in results.items()}
    rows = [[title, *cpu_ms, *ratios[title]] for title, cpu_ms in results.items()]
    for title, summarize in ("**geometric mean**", statistics.geometric_mean), ("**worst**", min):
        rows.append([title, None, None, None, *map(summarize, zip(*ratios.values(), strict=True))])
    print_table([title_header, peer_name, "cache off", "defaults", "ratio, cache off", "ratio, defaults"], rows)


def print_call_timings(timings):
    """`timings` is {(backend, size): {title: Timing}}. The emulator's wall time is omitted, since it is not ours."""
    fields_by_header = {
        "small: ms": ("sqlite", "small", "wall_ms"),
        "large: ms": ("sqlite", "large", "wall_ms"),
        "large: server CPU": ("sqlite", "large", "server_cpu_ms"),
        "large: client CPU": ("sqlite", "large", "client_cpu_ms"),
        "emulator, small: server CPU": ("dynamodb", "small", "server_cpu_ms"),
        "emulator, large: server CPU": ("dynamodb", "large", "server_cpu_ms"),
    }
    columns = {
        header: {title: getattr(timing, field) for title, timing in timings[backend, size].items()}
        for header, (backend, size, field) in fields_by_header.items()
    }
    print_columns("call", columns)
