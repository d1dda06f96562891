"""Whether a free answer is right: it holds one of the aliases, as whole words."""

import re
import unicodedata
from collections.abc import Callable, Sequence

Judge = Callable[[str, str, Sequence[str]], bool]  # from the question, the answer and the aliases

_ARTICLES = ("a", "an", "the")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_WORD = re.compile(
    r"""(?:(?<![\w.-])-?\.?)?\d+(?:\.\d+)*\w*
    | (?:[^\W_]|[\u0900-\u0dff])+ (?:[+#]+(?!\w))?  # Indic vowel signs are no letters to \w
    | [<>]""",
    re.VERBOSE,
)
_ACCENTS = re.compile("[\u0300-\u036f]")


def words(text: str) -> list[str]:
    """In lower case, without accents and punctuation. Signs that change a meaning stay, as in -5, 3.14 and C++."""
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", _THOUSANDS.sub("", text))).casefold().replace("\u2212", "-")
    return _WORD.findall(plain) or plain.split()


def matches(answer: str, aliases: Sequence[str]) -> bool:
    said = words(answer)
    return any(_holds(said, own) for own in map(words, aliases) if own)


def _holds(said: list[str], alias: list[str]) -> bool:
    """An "a" is taken for an article only at the start, since vitamin A is not vitamin C."""
    if set(alias) <= set(_ARTICLES):
        return said[-len(alias) :] == alias
    return _spaced(alias[alias[0] in _ARTICLES :]) in _spaced(said)


def _spaced(found: list[str]) -> str:
    return f" {' '.join(word for word in found if word != 'the')} "
