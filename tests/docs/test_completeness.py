"""The manual's links resolve, and it names every command, option and RPC."""

import re
from pathlib import Path

import click

from tracegrid.components.v1 import components_pb2
from tracegrid.weather.v1 import weather_pb2
from tracegrid_cli.main import tracegrid

PROJECT_ROOT = Path(__file__).parents[2]
README_PATH = PROJECT_ROOT / "README.md"
PAGE_PATHS = sorted((PROJECT_ROOT / "docs").glob("*.md"))


def read_prose(path):
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def iter_links(path):
    """Yield the target path and the anchor of each relative link."""
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read_prose(path)):
        yield (path.parent / target if target else path), anchor


def iter_subcommands(group):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield command
        if isinstance(command, click.Group):
            yield from iter_subcommands(command)


def find_undocumented(names):
    manual = "".join(path.read_text(encoding="utf-8") for path in PAGE_PATHS)
    return set(names) - set(re.findall(r"[\w-]+", manual))


def test_links_resolve():
    broken_links = [
        (path.name, target.name, anchor)
        for path in (README_PATH, PROJECT_ROOT / "CHANGELOG.md", *PAGE_PATHS)
        for target, anchor in iter_links(path)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert broken_links == []


def test_readme_links_every_page():
    assert set(PAGE_PATHS) - {target for target, _ in iter_links(README_PATH)} == set()


def test_commands_and_options_are_documented():
    commands = list(iter_subcommands(tracegrid))
    options = [param for command in commands for param in command.params if isinstance(param, click.Option)]
    names = [command.name for command in commands] + [flag for option in options for flag in option.opts]
    assert {"check-shipment", "--dry-run"} <= set(names)
    assert find_undocumented(names) == set()


def test_rpcs_are_documented():
    services = [
        service for module in (components_pb2, weather_pb2) for service in module.DESCRIPTOR.services_by_name.values()
    ]
    assert find_undocumented(method.name for service in services for method in service.methods) == set()
