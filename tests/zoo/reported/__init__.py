"""Faults from public bug reports. Each shows only where a few conditions meet."""

from . import blind, fifth, fourth, known, second, third
from .report import Reported

REPORTED = [*known.REPORTED, *blind.REPORTED, *second.REPORTED, *third.REPORTED, *fourth.REPORTED, *fifth.REPORTED]

__all__ = ["REPORTED", "Reported"]
