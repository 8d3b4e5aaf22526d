"""`tracegrid components`."""

import click

from tracegrid_cli.lazy_commands import LazyCommands

COMMAND_REFERENCES = {
    "import": "importing:import_components",
    "export": "exporting:export_components",
    "create": "writes:create_components",
    "update": "writes:update_components",
    "assemble": "writes:assemble_components",
    "remove": "writes:remove_component",
    "replace": "writes:replace_component",
    "lot": "writes:record_lot",
    "show": "queries:show_component",
    "children": "queries:list_children",
    "tree": "queries:show_tree",
    "lineage": "queries:show_lineage",
    "history": "queries:list_history",
    "lots": "lots:list_lots",
    "search": "search:search_components",
    "recall": "recall:recall_components",
    "hold": "holds:place_hold",
    "holds": "holds:list_holds",
    "release": "holds:release_hold",
    "check-shipment": "shipment:check_shipment",
    "check": "check:check_components",
}

components_group = click.Group(
    "components",
    commands=LazyCommands(__name__, COMMAND_REFERENCES),
    help="Record and import components, query their trees, history and lots, and recall or hold them.",
)
