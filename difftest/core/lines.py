"""Lines of source, as workers report them."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby

Lines = dict[str, frozenset[int]]
"""Line numbers by the path of their file. A negated one marks a function that torch.compile has rewritten."""


@dataclass(frozen=True, kw_only=True)
class FileCoverage:
    """The first lines of the statements in those functions of one file that a passing case entered."""

    reached: list[int]
    missed: list[int]
    digest: str = ""
    """Of the file, which a record does not hold."""


def by_file(places: Iterable[tuple[str, int]]) -> Lines:
    groups = groupby(sorted(places), lambda place: place[0])
    return {file: frozenset(line for _, line in group) for file, group in groups}


def joined(parts: Iterable[Lines]) -> Lines:
    whole: Lines = {}
    for part in parts:
        for file, numbers in part.items():
            whole[file] = whole[file] | numbers if file in whole else numbers
    return whole


def digest(source: bytes) -> str:
    """Tells whether line numbers still refer to the same text."""
    return hashlib.sha256(source).hexdigest()[:16]


def merged(parts: Iterable[Mapping[str, FileCoverage]]) -> dict[str, FileCoverage]:
    """A line is reached if any part reached it. Of two versions of one file, the later stands alone."""
    whole: dict[str, FileCoverage] = {}
    for part in parts:
        for name, new in part.items():
            old = whole[name] if name in whole and whole[name].digest == new.digest else new
            reached = {*old.reached, *new.reached}
            missed = {*old.missed, *new.missed} - reached
            whole[name] = FileCoverage(reached=sorted(reached), missed=sorted(missed), digest=new.digest)
    return dict(sorted(whole.items()))
