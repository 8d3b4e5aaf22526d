"""docs/errors.md lists exactly the reasons that the source raises."""

import ast
import re
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
REASON_PATTERN = r"[A-Z][A-Z_]+"


def iter_reasons(source):
    """Yield the upper-case literals that are passed as `reason=`, or assigned to `reason`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.keyword(arg="reason", value=value) | ast.Assign(targets=[ast.Name(id="reason")], value=value):
                yield from re.findall(f"'({REASON_PATTERN})'", ast.unparse(value))


def test_every_reason_is_documented():
    raised_reasons = {
        reason
        for package in ("common", "component_service", "weather_service")
        for path in (PROJECT_ROOT / package).rglob("*.py")
        for reason in iter_reasons(path.read_text())
    }
    page = (PROJECT_ROOT / "docs" / "errors.md").read_text()
    assert set(re.findall(rf"^\| `({REASON_PATTERN})` ", page, re.MULTILINE)) == raised_reasons
