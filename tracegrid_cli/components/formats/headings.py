"""The column headings that import recognizes, in English and German. To recognize another, extend `_HEADINGS`."""

import re
import unicodedata
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

ATTRIBUTE_PREFIX = "attribute:"
MAX_HEADING_LENGTH = 80  # a longer cell is a title or a note, and is not matched against the patterns


class Rank(IntEnum):
    """The precedence among headings of one role. The lowest is preferred."""

    EXACT = 0
    """The heading in an export."""
    SPECIFIC = 1
    SERIAL = 2
    GENERAL = 3
    WEAK = 4
    PART_NUMBER = 5
    """Usually identifies a design, and not one physical item."""
    WEAK_PART_NUMBER = 6
    UNCERTAIN = 7
    """Suggests the role, but is used only if an option selects it."""


class Heading(NamedTuple):
    """`role` is that of a `--ROLE-column` option, or one of these.

    date, clock: one half of a time. container: names an ancestor, or describes the parent. descriptive: carries no
    structure, whatever its values are. An unknown heading has the role "".
    """

    role: str
    rank: Rank


_NUMBER = "(ids?|nos?|nr|num|numbers?|nummern?|code|ref|reference|kennung)"
_SERIAL = f"((serial|serien|ser){_NUMBER}|serials?|sn|barcode|dmc|datamatrix(code)?|sfc)"
_LOT_OR_SERIAL = f"(lot|los|chargen)(or)?(serial|serien){_NUMBER}?"
_KEY = "((external|externe|database|internal)?id|key)"
_UNIT = "(component|child|unit|asset|node|equip(ment)?|object|objekt|device|geraete?|komponenten?|stockitem)"
_PART = "(part|item|material|product|produkt|artikel|article|teile?|bauteil|sach|inventoryitem)"
_LEVEL_NAME = "(vehicle|car|battery|(battery)?(pack|module|cell)|fahrzeug|batterie|(batterie)?(modul|zell(en?)?))"
_ANY = f"({_UNIT}|{_PART}|{_LEVEL_NAME})"
_ASSEMBLY = "((product|sub)?(assembly|assy)|baugruppen?)"
_PARENT = "(parent|superord(inate)?|superior|(next)?higher(level)?|ueberg(eord(n(et(e[mnrs]?)?)?)?)?|eltern|vater|ober)"
_FUNCTIONAL_LOCATION = "(funct?(ional)?loc(ation)?|techn(ischer)?platz)"
_CARRIER = "(container|pallet|palette|carton|handlingunit|host|(end|main|finished)(item|goods?|product))"
_LOT = "(lots?|batch(es)?)"
_GERMAN_LOT = "(chargen?|charg|los|schmelzen?)"
_LOT_QUALIFIER = (
    f"({_ANY}|raw(material)?|supplier|vendor|mfg|mfr|manufactur(er|ing)|prod(uction)?|lithium|nickel|cobalt|manganese"
    "|graphite|cathode|anode|electrolyte|lieferanten|hersteller|herstell|fertigungs|produktions|rohstoff)"
)
_ATTACHED = (
    "(fit|fitted|assembled|assembly|install|installed|installation|attached|einbau|(ein|ver)baut|eingebaut|montage)"
)
_REMOVED = (
    "(remov(ed?|al)|(un|de)install(ed|ation)?|dismantl(ed?|ing)|disassembl(ed|y)|detached|ausbau|ausgebaut|demontage"
    "|demontiert|entfernt)"
)
_WHEN = "(at|on|date|time|datetime|timestamp|am|datum|(uhr)?zeit(punkt)?)(utc)?"
_DETAIL = (
    r"\b(qty|quantity|count|size|name|description|desc|text|rev|revision|version|firmware|status|state|type|date|time|expiry"
    r"|expiration|uom|weight|mass|price|cost|by|reason|comments?|notes?|managed|management|tracking|tracked|controlled"
    r"|capacity|voltage|current|rate|cycles?|energy|percent|ah|mah|kwh|level|anzahl|typ|gewicht|preis|parking)\b"
    r"|(menge|groesse|bezeichnung|beschreibung|benennung|kurztext|datum|pflicht(ig)?|grund)\b"
)

# The first row whose pattern matches classifies a heading. A pattern must match all of the heading's words, either
# concatenated or joined by spaces. In the second form, `\b` is a word boundary.
_HEADINGS = (
    ("id", Rank.EXACT, "id"),
    ("id", Rank.SPECIFIC, f"componentid|child{_UNIT}?({_SERIAL}|{_KEY}|{_NUMBER})?|child{_ANY}{_SERIAL}"),
    ("id", Rank.SPECIFIC, "bomlines?(ids)?(component|product(id)?)(id|externalid|defaultcode)?|itemcodeitems"),
    ("id", Rank.SERIAL, f"({_UNIT}|{_PART})?{_SERIAL}"),
    ("id", Rank.GENERAL, f"{_LEVEL_NAME}({_SERIAL}|{_KEY})|{_UNIT}{_KEY}|(equip(ment)?|asset)({_NUMBER}|tag)?|equnr"),
    ("id", Rank.GENERAL, f"{_SERIAL}({_LEVEL_NAME}|{_UNIT})"),
    ("id", Rank.WEAK, f"{_KEY}|[ug]uid|(vin|fin|fahrgestell){_NUMBER}?|{_LOT_OR_SERIAL}"),
    ("id", Rank.PART_NUMBER, f"(component|komponenten?){_NUMBER}?|(part|item|teile?|bauteil){_KEY}|idnrk"),
    ("id", Rank.PART_NUMBER, f"(child|component)?{_PART}{_NUMBER}|child{_PART}|pn|matnr"),
    ("id", Rank.WEAK_PART_NUMBER, f"{_PART}|{_UNIT}{_NUMBER}?|number|sku|internalreference|internereferenz"),
    ("id", Rank.WEAK_PART_NUMBER, f"{_FUNCTIONAL_LOCATION}|tplnr|sub{_PART}{_NUMBER}?"),
    ("parent", Rank.EXACT, "parentid(id)?"),
    ("parent", Rank.SERIAL, f"{_PARENT}({_ANY}|{_ASSEMBLY})?{_SERIAL}|{_SERIAL}(of)?{_PARENT}{_ANY}?"),
    ("parent", Rank.PART_NUMBER, f"{_PARENT}({_PART}({_NUMBER}|{_KEY})?|pn|sku)"),
    ("parent", Rank.GENERAL, f"{_PARENT}({_ANY}|{_ASSEMBLY})?({_KEY}|{_NUMBER}|[ug]uid|tag|vin)?"),
    ("parent", Rank.GENERAL, f"{_PARENT}{_LOT_OR_SERIAL}|hequi|nha"),
    ("parent", Rank.GENERAL, "(installed|fitted|contained|assembled|eingebaut|verbaut)in|partof|belongsto|gehoertzu"),
    ("parent", Rank.WEAK, f"{_ASSEMBLY}({_SERIAL}|{_KEY}|{_NUMBER})?"),
    ("parent", Rank.WEAK, f"(sup|{_PARENT}){_FUNCTIONAL_LOCATION}|tplma"),
    ("level", Rank.UNCERTAIN, "(bom|tree|hierarchy)?(depth|tier|indent(ure|ation)?)|tiefe|niveau|nivel|livello"),
    ("level", Rank.GENERAL, f"(bom|indent(ure)?|explosion|expl|hierarchy|structure|tree)?(level|lvl|lev){_NUMBER}?"),
    ("level", Rank.GENERAL, "(aufloesungs|stuecklisten|struktur|hierarchie|bau)?(stufe|ebene)|outline(level|number)?"),
    ("type", Rank.EXACT, "type"),
    ("type", Rank.SPECIFIC, "(component|child|part|item|unit|asset|node)type|(komponenten|bauteil|teile)(typ|art)"),
    ("type", Rank.GENERAL, "kind|typ"),
    ("slot", Rank.EXACT, "slot"),
    ("slot", Rank.GENERAL, f"(slot|position|steckplatz|einbau(platz|position)){_NUMBER}?"),
    ("time", Rank.EXACT, "occurredat"),
    ("time", Rank.SPECIFIC, f"{_ATTACHED}{_WHEN}|date(of)?{_ATTACHED}"),
    ("time", Rank.GENERAL, "timestamp|datetime|zeitstempel"),
    ("clock", Rank.GENERAL, "time|(uhr)?zeit"),
    ("date", Rank.GENERAL, "date|datum"),
    ("removal", Rank.SPECIFIC, f"{_REMOVED}({_WHEN})?|(date|time)(of)?{_REMOVED}"),
    ("removal", Rank.UNCERTAIN, f"(valid|effective|installed|fitted)(to|until|thru|through)({_WHEN})?|(gueltig)?bis"),
    ("removal", Rank.UNCERTAIN, f"(end|ended|ende|to|out|replaced|replacement|tausch|getauscht){_WHEN}|until|datbi"),
    ("holds", Rank.EXACT, "openholds"),
    ("children", Rank.GENERAL, f"children|kinder|(sub|child|unter)?({_ANY}s|assemblies|komponenten|teile|baugruppen)"),
    ("container", Rank.UNCERTAIN, rf"{_LEVEL_NAME}|(level|lvl|l|stufe|ebene)\d+({_SERIAL}|{_KEY})?|einbau(ort)?"),
    ("container", Rank.UNCERTAIN, rf"(root|top(level)?|ancestor)({_PARENT}|{_ANY}|{_ASSEMBLY})?({_SERIAL}|{_KEY})?"),
    ("container", Rank.UNCERTAIN, f"{_CARRIER}({_KEY}|{_NUMBER}|sscc)?|sscc|producttmplid(id|defaultcode)?"),
    ("container", Rank.UNCERTAIN, "(built|mounted|used|consumed|packed|assembled|goes)(in|into)|(mounted|attached)to"),
    ("container", Rank.UNCERTAIN, r".*\b(father|mother|padre|p[eè]re|genitore)\b.*|.*(父|上级).*"),
    ("container", Rank.UNCERTAIN, rf"(?=.*\b{_PARENT}\b).*({_DETAIL}).*"),
    ("lot", Rank.GENERAL, f"{_LOT_QUALIFIER}?({_LOT}|{_GERMAN_LOT})(id)?(name|bezeichnung)"),
    ("removal", Rank.UNCERTAIN, rf".*\b{_REMOVED} ?{_WHEN}\b.*|(effectiv(e|ity)|validity)end{_WHEN}?|disabledate"),
    ("lot", Rank.UNCERTAIN, rf"{_LOT} {_NUMBER} .*({_DETAIL}).*|heat|melt|(coil|cast|reel){_NUMBER}|partie{_NUMBER}?"),
    ("descriptive", Rank.GENERAL, f".*({_DETAIL}).*|(last|first|full|initial|max|min|service|freight)charge"),
    ("descriptive", Rank.GENERAL, "(supplier|vendor|manufacturer|customer|order|user|operator|site|plant|station)id"),
    ("lot", Rank.GENERAL, r".*\b(lote|lotto)\b.*|批次号?|批号"),
    ("lot", Rank.UNCERTAIN, rf"(?=.*\b{_PARENT}\b).*\b({_LOT}|{_GERMAN_LOT})\b.*"),
    ("lot", Rank.GENERAL, rf"{_LOT_QUALIFIER}?(({_LOT}|{_GERMAN_LOT}){_NUMBER}?|(heat|melt){_NUMBER})\d*"),
    ("lot", Rank.GENERAL, f"{_GERMAN_LOT}{_NUMBER}?({_LOT_QUALIFIER}|lieferant)"),
    ("lot", Rank.GENERAL, rf".*\b{_LOT}{_NUMBER}?\b.*|.*chargen ?{_NUMBER}"),
    ("lot", Rank.UNCERTAIN, rf".*((?<![sp])(?<!pi)lot|batch|(?<!dis)(?<!sur)(?<!re)charge){_NUMBER}?\d*|charge\b.*"),
    ("parent", Rank.UNCERTAIN, rf".*\b{_PARENT}\b.*|(parent|uebergeord).*|pid"),
    ("removal", Rank.UNCERTAIN, rf".*\b{_REMOVED}\b.*"),
    ("id", Rank.WEAK, rf".+ (serial|serien){_NUMBER}?( {_NUMBER})?|.+ sn|.+serien(nummer|nr)"),
    ("id", Rank.UNCERTAIN, rf".+ (id|barcode)|.*\bserial\b.*|{_LEVEL_NAME}{_NUMBER}"),
)
_COMPILED_HEADINGS = [(Heading(role, rank), re.compile(pattern)) for role, rank, pattern in _HEADINGS]
_UNKNOWN = Heading("", Rank.UNCERTAIN)

_WORD_SEPARATOR = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[^\W\d])(?=\d)")
_UMLAUTS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue"})


@lru_cache(maxsize=4096)
def classify_heading(name: str) -> Heading:
    name = name.strip()
    if len(name) > MAX_HEADING_LENGTH or name.startswith(ATTRIBUTE_PREFIX):
        return _UNKNOWN
    words = _split_words(name)
    forms = "".join(words), " ".join(words)
    return next((heading for heading, pattern in _COMPILED_HEADINGS if any(map(pattern.fullmatch, forms))), _UNKNOWN)


def is_certain(name: str, *roles: str) -> bool:
    """Return whether the heading `name` has one of `roles`, and is used for it without an option."""
    heading = classify_heading(name)
    return heading.role in roles and heading.rank < Rank.UNCERTAIN


def names_hierarchy_level(name: str) -> bool:
    """Return whether `name` identifies the items of one level, such as "Pack Serial" or "VIN"."""
    return bool(re.match(rf"{_LEVEL_NAME}|[vf]in\b", " ".join(_split_words(name))))


def names_child(name: str) -> bool:
    """Return whether `name` implies an assembly, as the column "Component" of a single-level bill of materials does."""
    return bool(re.fullmatch(f"(component|komponenten?){_NUMBER}?|(child|sub|bomline).*|.*items", normalize_name(name)))


def is_surrogate_key(name: str) -> bool:
    return bool(re.fullmatch("[ug]uid", normalize_name(name)))


def is_lot_or_serial(name: str) -> bool:
    """Return whether `name` could be either, as Odoo's "Lot/Serial Number" could."""
    return bool(re.fullmatch(_LOT_OR_SERIAL, normalize_name(name)))


def is_parent_heading_of(parent_name: str, id_name: str) -> bool:
    """Return whether `parent_name` is `id_name` with a prefix, as "Parent Serial No" is for "Serial No"."""
    return bool(re.fullmatch(_PARENT + normalize_name(id_name).removeprefix("child"), normalize_name(parent_name)))


def normalize_name(name: str) -> str:
    """Case-fold `name`, transliterate its umlauts, and remove its whitespace and punctuation."""
    return "".join(_split_words(name))


def _split_words(name: str) -> list[str]:
    return _WORD_SEPARATOR.sub(" ", unicodedata.normalize("NFC", name)).casefold().translate(_UMLAUTS).split()
