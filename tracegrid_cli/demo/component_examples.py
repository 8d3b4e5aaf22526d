"""The `tracegrid components` commands of the tour, each with its heading."""

from tracegrid_cli.demo.sample_data import DEFECTIVE_LOT_ID

COMPONENT_EXAMPLES = [
    ("Components. What is cell C1211 inside?", "lineage C1211"),
    ("What is inside V3, whose pack has 4,416 cells?", "tree V3"),
    ("Which lots of material is V1 made from?", "lots V1"),
    (
        "One nickel lot is defective. V1 still has a module made with it, and V2 had one.",
        f"recall --lot {DEFECTIVE_LOT_ID}",
    ),
    (
        "Volta recalls the cells that it made from 2 to 3 February. Which vehicles have them?",
        "recall --type cell --where supplier=Volta --where made_on=2026-02-02..2026-02-03 --ancestor-type vehicle",
    ),
]
