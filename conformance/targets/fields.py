"""Readers for the values that users declare, whether they come from flags, TOML, keywords or a greeting."""

from __future__ import annotations

import difflib
import numbers
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from tilewise._errors import UsageError

Reader: TypeAlias = Callable[[Any], Any]
"""Returns the value in its usual form, or raises `ValueError` with what it must be."""


def suggest(word: object, known: Collection[str]) -> str:
    close = difflib.get_close_matches(str(word)[:100], list(known), n=1)
    return f"did you mean {close[0]}?" if close else f"the choices are {', '.join(known)}"


def read_fields(values: Mapping[str, Any], readers: Mapping[str, Reader], source: str) -> dict[str, Any]:
    """Check each value with the reader of its key. A value of None counts as left out."""
    result = {}
    for key, value in values.items():
        if key not in readers:
            raise UsageError(f"{source}: unknown key {reprlib.repr(key)}; {suggest(key, readers)}")
        if value is not None:
            try:
                result[key] = readers[key](value)
            except ValueError as error:
                raise UsageError(f"{source}: {key} is {reprlib.repr(value)}, but must be {error}") from None
    return result


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("a string that is not empty")
    return value


def seconds(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value <= 0 or not value <= 1e6:
        raise ValueError("a number of seconds above 0 and at most 1000000")
    return float(value)


def integer(lowest: int, highest: int) -> Reader:
    def read(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not lowest <= int(value) <= highest:
            raise ValueError(f"an integer from {lowest} to {highest}")
        return int(value)

    return read


def one_of(*choices: str) -> Reader:
    def read(value: Any) -> str:
        word = str(value) if isinstance(value, int) else value  # lse_base = 2
        if not isinstance(word, str) or word not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return word

    return read


def list_of(reader: Reader, *, may_be_empty: bool = False) -> Reader:
    def read(value: Any) -> tuple[Any, ...]:
        if isinstance(value, set | frozenset):  # the order shapes the cases, and must not follow the hash seed
            value = sorted(value, key=str)
        items = list(value) if isinstance(value, list | tuple | range) else [value]
        if not items and not may_be_empty:
            raise ValueError("a list that is not empty")
        try:
            return tuple(dict.fromkeys(reader(item) for item in items))
        except ValueError as error:
            raise ValueError(f"a list, each item {error}") from None

    return read
