"""Faults from public bug reports. Each shows only where a few conditions meet."""

from . import blind, eighth, fifth, fourth, known, second, seventh, sixth, third
from .report import Reported

REPORTED = [
    each for group in (known, blind, second, third, fourth, fifth, sixth, seventh, eighth) for each in group.REPORTED
]

__all__ = ["REPORTED", "Reported"]
