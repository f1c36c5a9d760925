"""A number as a spreadsheet shows it under its number format."""

import re
import unicodedata
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import lru_cache
from typing import NamedTuple

_TOKEN = re.compile(
    r"""
      "(?P<quoted>[^"]*)"
    | \\(?P<escaped>.)
    | \[\$(?P<currency>[^]-]*)[^]]*]
    | (?P<unseen>[_*]. | \[(?:black|blue|cyan|green|magenta|red|white|yellow|color\ ?\d+)])
    | (?P<digits>general | @ | [#?0]+(?:,[#?0]+)*(?:\.[#?0]*)? | \.[#?0]+)
    | (?P<other>.)
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_SCIENTIFIC = re.compile(r"0(?:\.(0+))?E\+(0+)")


class _Section(NamedTuple):
    before: str = ""
    digits: str = ""
    after: str = ""
    percent: bool = False


def show_number(number: Decimal, number_format: str) -> str | None:
    """None under a format that is not understood: fractions, conditions, digit masks."""
    with localcontext(rounding=ROUND_HALF_UP):
        if scientific := _SCIENTIFIC.fullmatch(number_format):
            decimals, places = map(len, scientific.groups(""))
            mantissa, _, exponent = f"{number:.{decimals}E}".partition("E")
            return f"{mantissa}E{int(exponent) if number else 0:+0{places + 1}}"
        if not (sections := _sections(number_format)):
            return None
        # The sections are for positive numbers, negative ones and zero, in that order.
        index = 1 if number < 0 else 2 if number == 0 else 0
        section = sections[index if index < len(sections) else 0]
        digits = _digits(abs(number) * (100 if section.percent else 1), section.digits)
    sign = "-" if number < 0 and len(sections) == 1 and digits.strip("0.,") else ""
    return sign + f"{section.before}{digits}{section.after}".strip()


@lru_cache(maxsize=256)
def _sections(number_format: str) -> list[_Section] | None:
    sections = [_Section()]
    # openpyxl spells the built-in accounting format without its semicolons.
    for token in _TOKEN.finditer(number_format.replace(")_(", ");_(")):
        kind, section = token.lastgroup or "", sections[-1]
        text = "" if kind == "unseen" else token[kind]
        if kind == "other" and text == ";":
            sections.append(_Section())
        elif kind == "digits" and not section.digits:
            sections[-1] = section._replace(digits=text)
        elif kind == "digits" or (kind == "other" and not _is_literal(text)):
            return None
        else:
            sections[-1] = _Section(
                section.before if section.digits else section.before + text,
                section.digits,
                section.after + text if section.digits else "",
                section.percent or (kind == "other" and text == "%"),
            )
    # A last section with @ is for text.
    return sections[:-1] if sections[1:] and sections[-1].digits == "@" else sections


def _is_literal(character: str) -> bool:
    return character in "%+-():" or unicodedata.category(character) in ("Sc", "So", "Zs")


def _digits(number: Decimal, pattern: str) -> str:
    if pattern.lower() in ("general", "@"):
        return f"{number:f}"
    if not pattern:
        return ""
    whole, point, fraction = pattern.partition(".")
    grouping = "," if "," in whole else ""
    before, _, after = f"{number:{grouping}.{len(fraction)}f}".partition(".")
    before = before.lstrip("0").zfill(whole.count("0"))
    return before + point + after.rstrip("0").ljust(fraction.count("0"), "0")
