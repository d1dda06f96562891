"""The errors that a user can put right."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral


class InputError(ValueError):
    """Bad input. The message gives the cause and the remedy; the CLI prints it without a traceback."""


class RowError(InputError):
    """Bad input in particular rows, numbered from 0 unless ``unit`` says otherwise."""

    def __init__(self, cause: str, rows: Iterable[int], remedy: str, unit: str = "row") -> None:
        self.cause, self.rows, self.remedy, self.unit = cause, [int(row) for row in rows], remedy, unit
        super().__init__(f"{cause} in {unit}{'s' * (len(self.rows) > 1)} {listing(self.rows)}. {remedy}")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:  # so that it can leave a worker process
        return type(self), (self.cause, self.rows, self.remedy, self.unit)


@contextmanager
def renumbered(numbers: Sequence[int], unit: str = "row") -> Iterator[None]:
    """Make errors name row ``i`` as its owner knows it: ``numbers[i]``, such as a line of a file."""
    try:
        yield
    except RowError as error:
        rows = sorted({numbers[row] for row in error.rows})
        raise RowError(error.cause, rows, error.remedy, unit) from None


def check_counts(most: int = 1000, /, **numbers: object) -> None:
    for name, number in numbers.items():
        low, high = (0, 2**31) if name == "seed" else (1, most)
        if not (isinstance(number, Integral) and low <= int(number) <= high):
            raise InputError(f"Got {name}={number}. Give a whole number from {low} to {high:,}.")


def listing(items: Iterable[object], limit: int = 8) -> str:
    """The first few items for a message, strings in quotes."""
    items = list(items)
    shown = ", ".join(repr(str(item)[:60]) if isinstance(item, str) else str(item) for item in items[:limit])
    return shown + (f" and {len(items) - limit:,} more" if len(items) > limit else "")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
