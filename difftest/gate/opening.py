"""Loads a target on the base, or says why the base has none to compare with."""

import os
from pathlib import Path

from ..errors import Unavailable, UsageError
from ..worker.client import Worker
from .adapter import only_forwards
from .base import Base, file_of
from .origins import Origins
from .pair import Pair, Shared
from .renames import predecessor
from .side import Side

_LACKS_A_NAME = ("importing it raised ImportError: cannot import name", "importing it raised AttributeError: module")


class NoBase(Exception):
    def __init__(self, reason: str, broken: bool = False) -> None:
        super().__init__(reason)
        self.broken = broken
        """Whether the base has the target, and cannot run it."""


def open_base(head: Worker, base: Base, notes: list[str]) -> Pair:
    target, sources, checkout = head.target, head.sources(), base.checkout
    assert isinstance(target, Side)
    module = "" if target.built_in else target.location.rpartition(":")[0]
    entry = file_of(target) or (Path(sources[module]).resolve() if module in sources else None)
    name, adapters = entry and base.name_of(entry), set(base.adapters)
    if name and not checkout and (file_of(target) or Path(name).stem == module):
        adapters.add(name)
    origins = Origins(base.root, checkout, adapters)
    origins.add(origins.head, sources)
    is_new = bool(checkout and name and name not in checkout.base_files)
    attribute, former = target.location.rpartition(":")[2], ""
    if checkout and name and name not in adapters and (old := predecessor(checkout, name, attribute)):
        former, is_new = f"{checkout.folder / old[0]}:{old[1]}", False
        notes.append(f"compared with {':'.join(old)}, which the change moves or renames")
    if checkout and name and is_new and name not in adapters:
        if not only_forwards(base.root / name):
            raise NoBase(f"{name} is new; if it only wraps a kernel that the base has, name it with --adapter")
        checkout.borrow(name)
    worker = Worker(base.base_side(target, former), head.settings, head.stop)
    try:
        _start(worker, head, origins, borrowed=is_new or not name or name in adapters)
        if is_new and not base.python and not origins.base.own.keys() - {name, *adapters}:
            raise NoBase(f"{name} is new, and imports nothing else from the repository")
    except BaseException:
        worker.close()
        raise
    if is_new:
        notes.append(f"{name} is new, so the base's kernel was called through it")
    return Pair(head, worker, Shared(origins, worker.backend, worker.domain))


def _start(worker: Worker, head: Worker, origins: Origins, borrowed: bool) -> None:
    """If the target's file is `borrowed` from the head, whatever it needs and the base lacks is simply new too."""
    absent, added = NoBase(f"the base has no kernel for {head.target.text}"), origins.added()
    try:
        worker.start()
    except (UsageError, Unavailable) as error:
        said = str(error).removeprefix(f"cannot load {worker.target.text}: ").rstrip(".")
        lacks_part = said.startswith(_LACKS_A_NAME) or any(f"No module named {m!r}" in said for m in added.values())
        if said.startswith("unknown function") or (borrowed and lacks_part):
            raise absent from None
        raise NoBase(f"the base cannot be loaded: {said}", broken=True) from None
    if worker.backend.op != head.backend.op:
        raise NoBase(f"on the base it computes {worker.backend.op}")
    sources = worker.sources()
    files = (sources[module] for module in added.values() if borrowed and module in sources)
    if any(origins.head.name_of(os.path.realpath(file)) in added for file in files):
        raise absent
    origins.add(origins.base, sources)
