"""One call of a kernel, as plain data."""

from collections.abc import Iterator, Mapping
from typing import Any


class Case(Mapping[str, Any]):
    """An operator's name and a value for each of its fields. Immutable; fields read as items or as attributes."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(name)
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return f"Case({self._values!r})"

    def replace(self, **changes: Any) -> "Case":
        return Case(self._values | changes)
