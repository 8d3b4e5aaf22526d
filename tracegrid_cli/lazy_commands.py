"""Commands that are imported on first use, so that each invocation imports only its own."""

import pkgutil
from collections import UserDict
from typing import Any

import click


class LazyCommands(UserDict[str, Any]):
    """The `commands` of a click.Group. `references` maps each command's name to "module:attribute" in `package`."""

    def __init__(self, package: str, references: dict[str, str]) -> None:
        super().__init__({name: f"{package}.{reference}" for name, reference in references.items()})

    def __getitem__(self, name: str) -> click.Command:
        command: click.Command = pkgutil.resolve_name(self.data[name])
        return command
