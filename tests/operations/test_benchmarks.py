"""The benchmarks use internal names, so a rename can break them. Nothing is timed here."""

from importlib import import_module

import pytest

from benchmarks.__main__ import SUITES
from benchmarks.tables import print_comparison


@pytest.mark.parametrize("name", SUITES)
def test_suite_imports(name):
    assert callable(import_module(f"benchmarks.{name}").main)


def test_comparison_table(capsys):
    print_comparison("call", "peer", {"get": (1.0, 2.0, 0.5), "import": (8000.0, 1000.0, 1000.0)})
    assert capsys.readouterr().out.splitlines()[3:] == [
        "| get | 1.00 | 2.00 | 0.50 | 0.50 | 2.00 |",
        "| import | 8,000 | 1,000 | 1,000 | 8.00 | 8.00 |",
        "| **geometric mean** |  |  |  | 2.00 | 4.00 |",
        "| **worst** |  |  |  | 0.50 | 2.00 |",
    ]
