"""Where two dumps part, and whether they were compared in full."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from megaweave.diagnostics._dumps import Call, DumpedTensor, by_origin, place
from megaweave.diagnostics._files import require
from megaweave.diagnostics._sheet import NotComparable, Sheet, modulus
from megaweave.diagnostics._text import count, plain


def _differing_owners(a: Sheet, b: Sheet, version: int) -> list[str | None] | None:
    """Empty if the whole tensors' checksums are equal, and None if they cannot be had."""
    ours, theirs = a.checksums(version), b.checksums(version)
    if ours is None or theirs is None or len(a.dtypes | b.dtypes) > 1:
        return None
    if (sum(ours.values()) - sum(theirs.values())) % modulus(version) == 0:
        return []
    return [owner for owner in [*ours, *theirs] if ours[owner] != theirs[owner]]


def _have_equal_pieces(a: Sheet, b: Sheet) -> bool:
    ours, theirs = ([(p.origin, p.dtype, p._checksum_of(2)) for p in s.pieces] for s in (a, b))
    return a.layout() == b.layout() and ours == theirs and all(None not in each for each in ours)


def _one_copy(sheet: Sheet) -> Sheet | None:
    """The first rank's part, if every rank is known to have the same."""
    first, *others = sheet.by_rank()
    alike = all(o.shape == first.shape and _differing_owners(first, o, 2) == [] for o in others)
    return first if alike else None


@dataclass
class Comparison:
    rtol: float = 0
    atol: float = 0
    compared: int = 0
    passed_over: Counter[str] = field(default_factory=Counter)
    findings: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return not any(self.passed_over.values())

    def _by_checksum(self, a: Sheet, b: Sheet) -> str | None:
        if (a.overlaps() or b.overlaps()) and set(a.layout()) != set(b.layout()):
            raise NotComparable("over the size cap")
        owners = _differing_owners(a, b, 2)
        if owners == []:
            return None
        owners = owners or _differing_owners(a, b, 1)
        if not owners or self.rtol or self.atol:
            raise NotComparable("over the size cap")
        where = f", {owners[0]}" if owners[0] else ""
        return f"{where}: the checksums differ; raise max_tensor_bytes to see the element"

    def _differs(self, ours: Any, theirs: Any) -> Any:
        """NaN equals NaN. Integers, such as the ids of experts, get no tolerance."""
        numpy = require("numpy")
        with numpy.errstate(all="ignore"):
            differs = ours != theirs
            if "f" not in (ours.dtype.kind, theirs.dtype.kind):
                return differs
            if self.rtol or self.atol:
                differs &= ~numpy.isclose(
                    ours.astype("f8"), theirs.astype("f8"), self.rtol, self.atol
                )
            else:
                differs |= numpy.signbit(ours) != numpy.signbit(theirs)
            return differs & ((ours == ours) | (theirs == theirs))

    def _by_value(self, a: Sheet, b: Sheet) -> str | None:
        numpy = require("numpy")
        ours, theirs = a.values(), b.values()
        differs = self._differs(ours, theirs)
        if not differs.any():
            return None
        with numpy.errstate(all="ignore"):
            most = abs(ours[differs].astype("f8") - theirs[differs]).max()
        row, column = divmod(int(differs.argmax()), a.shape[1])
        (piece, first), (other, _) = a.piece_at(row), b.piece_at(row)
        where = f"{piece.owner}, its row {row - first}" if piece.owner else f"row {row}"
        return (
            f", {where}, column {a.column + column}: {ours[row, column]!s} in A (rank "
            f"{piece.rank}), {theirs[row, column]!s} in B (rank {other.rank}); "
            f"{differs.sum()} of {differs.size} elements differ"
            + ("" if numpy.isnan(most) else f", by up to {most:.3g}")
        )

    def _have_close_sums(self, a: Sheet, b: Sheet) -> bool:
        """Whether the ranks hold partial sums of one tensor, such as a gate's gradient."""
        parts = a.by_rank(), b.by_rank()
        if not (a.is_stored and b.is_stored) or len({p.shape for p in parts[0] + parts[1]}) > 1:
            return False
        with require("numpy").errstate(all="ignore"):
            ours, theirs = (sum(part.values().astype("f8") for part in own) for own in parts)
        return not self._differs(ours, theirs).any()

    def _tensor(self, a: Sheet, b: Sheet, same_ranks: bool) -> str | None:
        if a.shape != b.shape and not same_ranks:
            ours, theirs = _one_copy(a), _one_copy(b)
            if ours and theirs and ours.shape == theirs.shape:
                a, b = ours, theirs
            elif a.pieces[0].io == "output" and self._have_close_sums(a, b):
                return None
            elif a.pieces[0].io == "output":
                raise NotComparable("shaped by the number of ranks")
            elif a.checksums() is None or b.checksums() is None:
                raise NotComparable("over the size cap")
        if a.shape != b.shape:
            return f": its shape is {a.shape} in A and {b.shape} in B"
        if a.column != b.column:
            raise NotComparable("of which the dumps hold other columns")
        try:
            return self._by_value(a, b) if a.is_stored and b.is_stored else self._by_checksum(a, b)
        except NotComparable:
            if _have_equal_pieces(a, b):
                return None
            raise

    def _differences(self, a: Call, b: Call) -> Iterator[tuple[DumpedTensor, str]]:
        same_ranks = [launch.rank for launch in a] == [launch.rank for launch in b]
        ours, theirs = by_origin(a), by_origin(b)
        shared = [key for key in ours if key in theirs]
        # Only a launch on several ranks has tasks that send its inputs.
        names = {name for _, _, name in shared}
        self.passed_over["tensors in one dump only"] += sum(
            same_ranks or io == "output" or name not in names
            for _, io, name in ours.keys() ^ theirs.keys()
        )
        for key in shared:
            try:
                found = self._tensor(Sheet(ours[key]), Sheet(theirs[key]), same_ranks)
            except NotComparable as reason:
                self.passed_over[f"tensors {reason}"] += 1
                continue
            self.compared += 1
            if found:
                tensor = ours[key][0]
                yield tensor, f"{a[0].title()}: {place(tensor)}{found}"
        for file in filter(None, (launch.file for launch in a + b)):
            file.forget()

    def _parts(self, whole_a: Call, whole_b: Call) -> bool:
        """Notes what differs in two launches, and says whether their results do."""
        a, b = _comparable_ranks(whole_a, whole_b)
        self.passed_over["ranks' launches in one dump only"] += len(whole_a + whole_b) - len(a + b)
        if any(launch.outcome == "skipped" for launch in a + b):
            self.passed_over["skipped launches"] += 1
            return False
        for tensor, words in self._differences(a, b):
            if tensor.io == "output":
                self.findings.append(f"First stage that differs: {words}")
                return True
            if not self.findings:
                self.findings.append(f"First difference: {words}")
        fails_in_a, fails_in_b = (any(l.outcome != "done" for l in call) for call in (a, b))
        if fails_in_a != fails_in_b:
            self.findings.append(f"{a[0].title()} failed in {'A' if fails_in_a else 'B'} only")
            return True
        self.passed_over["the ends of failed launches"] += fails_in_a
        return False

    def run(self, a: list[Call], b: list[Call]) -> None:
        """Pairs the nth launch of a kernel with the nth. It stops at the first stage that parts."""
        if len(levels := {launch.level for call in a + b for launch in call}) > 1:
            raise ValueError(f"cannot compare dumps of {' and '.join(sorted(levels))} level")
        waiting: dict[tuple[str, str], list[Call]] = defaultdict(list)
        for call in reversed(b):
            waiting[call[0].kernel, call[0].direction].append(call)
        for call in a:
            if not (others := waiting[call[0].kernel, call[0].direction]):
                self.passed_over["launches in A only"] += 1
            elif self._parts(call, others.pop()):
                return
        self.passed_over["launches in B only"] += sum(map(len, waiting.values()))
        if not self.compared:
            raise ValueError(f"the dumps have nothing to compare. {self._omissions()}")

    def _omissions(self) -> str:
        items = [f"{what}: {number}" for what, number in self.passed_over.items() if number]
        return f"Not compared: {'; '.join(items)}." if items else ""

    def describe(self) -> str:
        tensors = count(self.compared, "tensor")
        undecided = f"Undecided: no difference in {tensors}, but the rest may differ."
        verdict = self.findings or [
            f"The dumps agree in {tensors}." if self.is_complete else undecided
        ]
        return "\n".join(map(plain, filter(None, [*verdict, self._omissions()])))


def _comparable_ranks(a: Call, b: Call) -> tuple[Call, Call]:
    def is_whole(call: Call) -> bool:
        return call[-1].rank == len(call) - 1 and len(call) % call[0].group_size == 0

    if is_whole(a) and is_whole(b):
        return a, b
    common = {launch.rank for launch in a} & {launch.rank for launch in b}
    if not common or a[0].group_size != b[0].group_size:
        name, call = ("B", b) if is_whole(a) else ("A", a)
        raise ValueError(
            f"{name} holds {call[0].title()} only from ranks {[l.rank for l in call]} of "
            f"{call[0].group_size}, which is too few to compare it with the other's ranks"
        )
    return [l for l in a if l.rank in common], [l for l in b if l.rank in common]
