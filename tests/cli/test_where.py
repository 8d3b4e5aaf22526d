"""The syntax of `--where`."""

import pytest

from common.errors import InvalidArgument
from tracegrid_cli.components.where import parse_conditions


@pytest.mark.parametrize(
    ("expressions", "expected"),
    [
        (["x=Volta"], {"equals": ["Volta"]}),
        (["x = Volta, Inc. "], {"equals": ["Volta, Inc."]}),
        (["x == Volta"], {"equals": ["Volta"]}),
        (["x=007", "x=a=b"], {"equals": ["007", "a=b"]}),
        (["x==1..2,3 "], {"equals": ["1..2,3 "]}),
        (["x=="], {"equals": [""]}),
        (["x=-1e-3..3.7"], {"number_range": {"min": -0.001, "max": 3.7}}),
        (["x=..0"], {"number_range": {"max": 0}}),
        (["x>=0", "x<=5"], {"number_range": {"min": 0, "max": 5}}),
        (["x=20260301.0.."], {"number_range": {"min": 20260301}}),
        (["x=2026-03-01 .. 2026-W11"], {"date_range": {"first": "2026-03-01", "last": "2026-W11"}}),
        (["x>=2026-03-01T06:00+01:00"], {"date_range": {"first": "2026-03-01T06:00+01:00", "last": ""}}),
        (["x=2026-03-01"], {"date_range": {"first": "2026-03-01", "last": "2026-03-01"}}),
    ],
)
def test_parses_condition(expressions, expected):
    assert parse_conditions(expressions) == [{"name": "x", **expected}]


@pytest.mark.parametrize(
    ("expressions", "expected_message"),
    [
        (["supplier"], "expected NAME=VALUE"),
        (["=Volta"], "expected NAME=VALUE"),
        (["x="], "the value is missing"),
        (["x!=1"], "!= is not supported"),
        (["x>1"], "> is not supported"),
        (["x=>1"], "=> is not supported"),
        (["x=A,B"], "repeat --where"),
        (["x=1...5"], "a range is FIRST..LAST"),
        (["x=.."], "a range is FIRST..LAST"),
        (["x=A1..A9"], "write 'x==A1..A9'"),
        (["x=3,5..3,7"], "both numbers"),
        (["x=01/03/2026..09/03/2026"], "both dates"),
        (["x=2026-03..2026-04"], "both dates"),
        (["x=1..2026-03-09"], "both dates"),
        (["x=20260301..20260309"], "write 2026-03-01 or 20260301.0"),
        (["x=1..2", "x=5..6"], "cannot be combined"),
        (["x=1..2", "x=A"], "cannot be combined"),
        (["x>=1", "x<=2026-03-09"], "cannot be combined"),
    ],
)
def test_rejects_ambiguous_condition(expressions, expected_message):
    with pytest.raises(InvalidArgument) as error:
        parse_conditions(expressions)
    assert expected_message in str(error.value)
