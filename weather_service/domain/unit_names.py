"""Normalizes the unit strings of files, such as `m s**-1`, `m s-1` and `m/s`."""

import re

WATER_DEPTH_UNIT = "m of water equivalent"

# Keys are in lower case, without whitespace, `*` or `^`. ECMWF writes `~` for a unit that it does not state.
_UNITS_BY_ALIAS = {
    alias: unit
    for unit, aliases in {
        "": ("~", "unknown"),
        "1": ("(0-1)", "0-1", "dimensionless", "numeric", "proportion", "fraction"),
        "%": ("percent",),
        "K": ("k", "kelvin", "degk", "degreek", "degreesk", "degree_k", "degrees_k", "degreeskelvin"),
        "Pa": ("pa", "pascal", "pascals"),
        "m": ("m", "mofwaterequivalent", "mofwater", "metre", "metres", "meter", "meters"),
        "s": ("second", "seconds"),
        "degrees": ("degrees", "degree", "degreetrue", "degreestrue", "degree_true", "deg"),
        "radians": ("radian", "rad"),
        "m/s": ("m/s", "ms-1", "meter/second", "meters/second", "metres/second", "meterspersecond", "metrespersecond"),
        "J/m2": ("j/m2", "jm-2", "wm-2s", "wsm-2"),
        "W/m2": ("w/m2", "wm-2"),
        "m2/s2": ("m2s-2",),
        "kg/m3": ("kgm-3",),
        "kg/m2/s": ("kgm-2s-1",),
    }.items()
    for alias in aliases
}
_FACTOR_PATTERN = re.compile(r"([A-Za-z]+)(-?)([0-9]?)")


def normalize_unit(unit: str) -> str:
    """Return the canonical form of `unit`, such as `kg/m2` for `kg m**-2`. Other text is returned unchanged."""
    key = re.sub(r"[\s*^]", "", unit.lower())
    if key in _UNITS_BY_ALIAS:
        return _UNITS_BY_ALIAS[key]
    if "codetable" in key:
        return "1"
    numerator, denominator = list[str](), list[str]()
    for factor in re.sub(r"\*\*|\^", "", unit).split():
        if not (match := _FACTOR_PATTERN.fullmatch(factor)):
            return unit
        symbol, sign, exponent = match.groups()
        (denominator if sign else numerator).append(symbol + exponent.removeprefix("1"))
    return "/".join([" ".join(numerator) or "1", *denominator]) if denominator else " ".join(numerator)
