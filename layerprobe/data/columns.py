"""Finding the column that has a role, where the user has not named it."""

from collections.abc import Callable, Sequence
from typing import Any

from layerprobe.data.tables import Table, plain_name
from layerprobe.errors import InputError, listing


def named_column(table: Table, role: str, names: Sequence[str]) -> str:
    """The one that is called as the role is, or else the only one with any of these names."""
    found = [name for name in names if name in table.columns]
    return role if role in found else _only(table, role, found)


def likely_column(
    table: Table, role: str, names: Sequence[str], fits: Callable[[list[Any]], bool], taken: set[str]
) -> str:
    """The only free one with any of these names, or else the only one whose cells fit."""
    free = [name for name in table.columns if name not in taken]
    found = [name for name in free if name in names] or [name for name in free if fits(table.columns[name])]
    guessed = [name for name in found if name not in names]
    if any(len(name.split()) > 3 or name in set(map(plain_name, table.columns[name])) for name in guessed):
        raise InputError(
            f"{table.name} seems to have no header: its first row looks like data. Add one, or name the {role} column."
        )
    return _only(table, role, found)


def holds_texts(cells: list[Any]) -> bool:
    phrases = {cell for cell in cells if isinstance(cell, str) and len(cell.split()) > 1}
    return len(phrases) > len(cells) / 2


def holds_labels(cells: list[Any]) -> bool:
    return 2 <= len({plain_name(cell) for cell in cells}) <= min(50, len(cells) / 3)


def _only(table: Table, role: str, found: list[str]) -> str:
    if len(found) != 1:
        raise InputError(
            f"Cannot tell which column of {table.name} holds the {role}. "
            f"Name one of {listing(found or table.columns, 20)} with {role}= (--{role})."
        )
    return found[0]
