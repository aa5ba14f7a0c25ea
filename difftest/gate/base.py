"""What a change is compared with, and how a target is found there."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import UsageError
from ..targets import Target, is_installed
from .checkout import Checkout, top_of
from .side import Side


@dataclass(frozen=True)
class Base:
    root: Path
    """The top of the working tree."""
    scratch: Path
    checkout: Checkout | None
    python: str
    adapters: tuple[str, ...] = ()

    def head_side(self, target: Target) -> Side:
        return Side(**vars(target), tree=str(self.root), scratch=str(self.scratch))

    def base_side(self, head: Side, former: str = "") -> Side:
        """`former` is the target's name on the base, if it has another there."""
        side = replace(head, python=self.python or head.python, own_caches=True, installed_first=bool(self.python))
        if not self.checkout:
            return side
        tree = self.checkout.folder
        folder = tree / Path(head.folder).resolve().relative_to(self.root)
        folder.mkdir(parents=True, exist_ok=True)
        text = former or head.text
        if not former and (file := file_of(head)):
            place, _, attribute = text.rpartition(":")
            twin = tree / file.relative_to(self.root) if file.is_relative_to(self.root) else file
            text = text if (folder / place).resolve() == twin else f"{twin}:{attribute}"
        return replace(side, text=text, folder=str(folder), tree=str(tree), redirect=((str(self.root), str(tree)),))

    def name_of(self, file: Path) -> str | None:
        """A file's name in the working tree, if it lies there."""
        inside = file.is_relative_to(self.root) and not is_installed(str(file))
        return str(file.relative_to(self.root)) if inside else None


def base_for(folder: Path, revision: str | None, python: str, adapters: Sequence[Path], scratch: Path) -> Base:
    for path in adapters:
        if not os.path.isfile(folder / path):
            raise UsageError(f"--adapter {path} is not a file.")
    try:
        root = top_of(folder)
    except UsageError:
        if revision is not None:
            raise
        root = folder.resolve()
    base = Base(root, scratch, None if revision is None else Checkout(root, revision, scratch), python)
    names = tuple(filter(None, (base.name_of((folder / path).resolve()) for path in adapters)))
    if base.checkout:
        if not python:
            base.checkout.borrow_built()
        for name in names:
            base.checkout.borrow(name)
    return replace(base, adapters=names)


def file_of(target: Target) -> Path | None:
    """The file that a target names, if it names one."""
    place = target.text.rpartition(":")[0]
    return Path(target.folder, place).resolve() if place.endswith(".py") or os.sep in place else None
