"""Labels as people write them: booleans, numbers or words, each spelt in one way."""

import re
from collections import Counter
from decimal import Decimal
from typing import Any
from unicodedata import normalize

import numpy as np

from layerprobe.data.tables import as_typed, check_filled
from layerprobe.errors import RowError, listing

_FEW_NUMBERS = 30  # so few may be names, such as the versions 1.1 and 1.10
_BOOLEANS = {"true": True, "false": False}
_NUMBER = re.compile(r"[+-]?(0|[1-9]\d{0,17})(\.\d+)?([eE][+-]\d{1,2})?")  # no leading zeros: "007" is a name
_NO_VALUE = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "inf", "#div/0!", "#value!", "#ref!", "#name?"}


def read_labels(cells: list[Any]) -> list[Any]:
    """Booleans if all are, else numbers if all are, else words."""
    if nested := [row for row, cell in enumerate(cells) if isinstance(cell, list | dict)]:
        raise RowError("More than one label", nested, "Give each example a single value.")
    words = [" ".join(as_typed(cell).split()) for cell in cells]
    check_filled(words, "No label")
    distinct = set(words)
    values: dict[str, Any] = {word: _BOOLEANS[word.lower()] for word in distinct if word.lower() in _BOOLEANS}
    numbers = {word: Decimal(plain) for word in distinct if _NUMBER.fullmatch(plain := normalize("NFKC", word))}
    whole = all(number == int(number) for number in numbers.values())
    if not values or set(numbers.values()) <= {0, 1}:
        kind = bool if values else int if whole else float
        values |= {word: kind(number) for word, number in numbers.items()}
    rest = distinct - values.keys()
    if not rest:
        fractions = Counter(number for number in numbers.values() if number != int(number))
        twins = sorted(word for word, number in numbers.items() if fractions[number] > 1)
        if twins and len(distinct) <= _FEW_NUMBERS:
            remedy = "Spell each class one way, or rename them if they are different classes."
            raise RowError(
                f"Labels that are one number ({listing(twins)})", np.flatnonzero(np.isin(words, twins)), remedy
            )
        return [values[word] for word in words]
    if values and all(word.lower() in _NO_VALUE for word in rest):
        remedy = "Fill them in or remove those rows; if it is a class, give it another name."
        raise RowError(
            f"The label {listing(rest)} looks like a missing value",
            np.flatnonzero(np.isin(words, list(rest))),
            remedy,
        )
    first_spelling: dict[str, str] = {}
    if rows := [row for row, word in enumerate(words) if first_spelling.setdefault(word.casefold(), word) != word]:
        pair = listing([first_spelling[words[rows[0]].casefold()], words[rows[0]]])
        remedy = "Spell each class one way, or rename them if they are different classes."
        raise RowError(f"Labels that differ only by case ({pair})", rows, remedy)
    return words
