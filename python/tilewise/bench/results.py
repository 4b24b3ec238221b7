"""What a run found. `to_json` and `from_json` are the stored format."""

from __future__ import annotations

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from tilewise._errors import UsageError

SCHEMA_VERSION = 1
OURS = "tilewise"


@dataclass
class Entry:
    """One contender on one shape."""

    seconds: float  # the median
    spread: float  # the interquartile range, as a share of the median
    budget_used: float | None  # None for a peer that computes no answer


@dataclass
class Row:
    shape: str
    work: float  # FLOPs, or the bytes of K and V when decoding
    peak: float | None  # of that, each second
    entries: dict[str, Entry] = field(default_factory=dict)  # only answers that passed the budget
    left_out: dict[str, str] = field(default_factory=dict)  # contender: why

    def admits(self, name: str, budget_used: float | None) -> bool:
        """Whether a contender's answer earns it a time. If not, it is left out with the reason."""
        if budget_used is not None and budget_used > 1:
            self.left_out[name] = f"a wrong answer, at {budget_used:.3g} times its budget"
        return name not in self.left_out

    def ratio(self, peer: str | None = None) -> float | None:
        """Our speed over that of `peer`, or of the fastest peer."""
        theirs = [entry.seconds for name, entry in self.entries.items() if name != OURS and peer in (None, name)]
        return min(theirs) / self.entries[OURS].seconds if theirs and OURS in self.entries else None

    @property
    def rate(self) -> float | None:
        return self.work / self.entries[OURS].seconds if OURS in self.entries else None

    @property
    def share_of_peak(self) -> float | None:
        return self.rate / self.peak if self.rate and self.peak else None


@dataclass
class Table:
    """One suite with one number of threads."""

    suite: str
    unit: str  # "FLOP" or "B"
    target: float
    threads: int | None
    rows: list[Row]

    @property
    def title(self) -> str:
        return self.suite + ("" if self.threads is None else f", {self.threads} thread{'s' * (self.threads > 1)}")

    @property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.entries if name != OURS))

    def ratios(self, peer: str | None = None) -> list[float]:
        return [ratio for row in self.rows if (ratio := row.ratio(peer)) is not None]

    def ratio(self, peer: str | None = None) -> float | None:
        ratios = self.ratios(peer)
        return statistics.geometric_mean(ratios) if ratios else None


@dataclass
class Results:
    machine: dict[str, Any]
    tables: list[Table] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # suite: why
    tiny_call_seconds: float | None = None

    @property
    def all_correct(self) -> bool:
        return all(OURS in row.entries for table in self.tables for row in table.rows)

    def to_json(self) -> str:
        stored = asdict(self)
        for table, stored_table in zip(self.tables, stored["tables"], strict=True):
            stored_table |= {"ratio": table.ratio(), "ratios": {peer: table.ratio(peer) for peer in table.peers}}
            for row, stored_row in zip(table.rows, stored_table["rows"], strict=True):
                stored_row |= {"ratio": row.ratio(), "share_of_peak": row.share_of_peak}
        return json.dumps({"schema_version": SCHEMA_VERSION} | stored, indent=1)

    @classmethod
    def from_json(cls, text: bytes, source: str) -> Results:
        def row(stored: dict[str, Any]) -> Row:
            entries = {name: Entry(**entry) for name, entry in stored["entries"].items()}
            if not all(0 < entry.seconds < math.inf for entry in entries.values()):
                raise ValueError("a time is not positive")
            return Row(stored["shape"], float(stored["work"]), stored["peak"], entries, stored["left_out"])

        def table(stored: dict[str, Any]) -> Table:
            rows = list(map(row, stored["rows"]))
            return Table(stored["suite"], stored["unit"], float(stored["target"]), stored["threads"], rows)

        try:
            stored = json.loads(text)
            if stored["schema_version"] != SCHEMA_VERSION:
                raise ValueError(f"its schema_version is {stored['schema_version']!r}, not {SCHEMA_VERSION}")
            machine = {name: stored["machine"][name] for name in ("cpu", "gpu", "versions")}
            return cls(machine, list(map(table, stored["tables"])), stored["skipped"], stored["tiny_call_seconds"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(f"{source} is not the JSON of `tilewise bench`: {error!r}") from None
