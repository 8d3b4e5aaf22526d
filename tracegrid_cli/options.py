"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click


def option_with_envvar[F: Callable[..., Any]](flag: str, **attributes: Any) -> Callable[[F], F]:
    """Declare an option that also reads an environment variable: TRACEGRID_CACHE_MB for `--cache-mb`."""
    envvar = "TRACEGRID_" + flag.removeprefix("--").upper().replace("-", "_")
    return click.option(flag, envvar=envvar, show_envvar=True, **attributes)


def get_default_store() -> str:
    import platformdirs

    return f"sqlite:{platformdirs.user_data_dir('tracegrid')}"


def store_option[F: Callable[..., Any]](command: F) -> F:
    add_option: Callable[[F], F] = option_with_envvar(
        "--store",
        default=get_default_store,
        metavar="STORE",
        help="sqlite:DIRECTORY or dynamodb:TABLE_PREFIX. The default is SQLite, in the user data directory.",
    )
    return add_option(command)
