"""The statements of a source file's functions, and which of them a set of line numbers shows to have been reached."""

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import decode_source

_PRAGMA = re.compile(r"#\s*pragma[:\s]?\s*no\s*cover", re.IGNORECASE)
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
_CATCHING = ast.Try | ast.TryStar | ast.With | ast.AsyncWith
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")


@dataclass(frozen=True)
class Statement:
    node: ast.stmt
    lines: range
    """All of a simple statement's, or those of a compound one's heading."""
    depth: int
    after: int | None
    """The line of the statement that must have been reached before it."""
    excused: bool
    """By a pragma, or because it leads only to an error, which no passing case could reach."""
    goes_on: bool
    """Whether another statement must be reached after it."""

    @property
    def line(self) -> int:
        return self.node.lineno

    @cached_property
    def code(self) -> str:
        """The same however it is formatted or commented. It leaves out the statements inside."""
        parts = (value for name, value in ast.iter_fields(self.node) if name not in _BLOCKS)
        flat = (each for part in parts for each in (part if isinstance(part, list) else [part]))
        return f"{self.depth} {type(self.node).__name__} {[ast.dump(x) if isinstance(x, ast.AST) else x for x in flat]}"


@dataclass
class Function:
    name: str
    """With those of the classes and functions around it."""
    heading: range
    lines: range
    statements: list[Statement]
    """Without those of the functions that it defines."""

    def split(self, seen: Collection[int]) -> tuple[set[int], set[int]]:
        """The first lines of the statements that were reached, and of those that were missed.

        Both are empty if the function was not entered, or if no run through it could give these lines. A run that
        stops short has raised, unless it is torch.compile's code, which runs under the numbers of a few statements.
        """
        hit = [each for each in self.statements if any(line in seen for line in each.lines)]
        reached = {each.line for each in hit}
        followed = {each.after for each in hit if each.after}
        stops_short = any(each.goes_on and each.line not in followed for each in hit)
        if not hit or followed - reached or (stops_short and any(-line in seen for line in self.heading)):
            return set(), set()
        return reached, {each.line for each in self.statements if not each.excused} - reached


def functions(source: bytes) -> list[Function]:
    """Empty if this version of Python cannot read it."""
    try:
        text = decode_source(source)
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return []
    pragmas = {number for number, line in enumerate(text.split("\n"), 1) if _PRAGMA.search(line)}
    return list(_functions_in(tree, pragmas, "", excused=False))


def _functions_in(parent: ast.AST, pragmas: set[int], prefix: str, excused: bool) -> Iterator[Function]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt | ast.excepthandler | ast.match_case):
            marked = excused or (isinstance(node, ast.stmt) and not pragmas.isdisjoint(_heading(node)))
            if isinstance(node, _FUNCTIONS) and not _runs_in_the_compiler(node):
                lines = range(node.lineno, (node.end_lineno or 0) + 1)
                statements = list(_statements(node.body, pragmas, 0, None, marked, may_stop=False))
                yield Function(prefix + node.name, _heading(node), lines, statements)
            within = f"{prefix}{node.name}." if isinstance(node, _FUNCTIONS | ast.ClassDef) else prefix
            yield from _functions_in(node, pragmas, within, marked)


def _statements(
    block: Sequence[ast.stmt], pragmas: set[int], depth: int, after: int | None, excused: bool, may_stop: bool
) -> Iterator[Statement]:
    excused = excused or (depth > 0 and _is_error(block[-1]) and not any(map(_can_leave, block)))
    nodes = list(filter(_runs, block))
    for node in nodes:
        heading = _heading(node)
        marked = excused or not pragmas.isdisjoint(heading)
        if isinstance(node, ast.Try | ast.TryStar):  # `try:` itself does nothing
            inner_after = after
        else:
            goes_on = not may_stop and node is not nodes[-1] and not _may_stop(node)
            yield Statement(node, heading, depth, after, marked or _is_error(node), goes_on)
            inner_after = after = node.lineno
        start = heading[0]
        for inner in () if isinstance(node, _FUNCTIONS | ast.ClassDef) else _blocks(node):
            marked = excused or not pragmas.isdisjoint(range(start, inner[0].lineno))  # on its `if`, `else` or `except`
            catches = may_stop or isinstance(node, _CATCHING)
            yield from _statements(inner, pragmas, depth + 1, inner_after, marked, catches)
            start = (inner[-1].end_lineno or start) + 1


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for name in _BLOCKS:
        if name in ("handlers", "cases"):
            yield from (each.body for each in getattr(node, name, ()))
        elif block := getattr(node, name, None):
            yield block


def _heading(node: ast.stmt) -> range:
    first = min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])
    inner = next(_blocks(node), None)
    if inner is None:
        return range(first, (node.end_lineno or first) + 1)
    body = inner[0]
    begins = min([body.lineno, *(each.lineno for each in getattr(body, "decorator_list", ()))])
    return range(first, max(begins, node.lineno + 1))


def _runs(node: ast.stmt) -> bool:
    """Python compiles nothing for the others."""
    if isinstance(node, ast.Expr):
        return not isinstance(node.value, ast.Constant)
    if isinstance(node, ast.AnnAssign):
        return node.value is not None
    return not isinstance(node, ast.Pass | ast.Global | ast.Nonlocal)


def _may_stop(node: ast.stmt) -> bool:
    """An import does if it is optional, and the caller falls back."""
    is_jump = isinstance(node, ast.Return | ast.Raise | ast.Break | ast.Continue | ast.Import | ast.ImportFrom)
    return is_jump or isinstance(getattr(node, "value", None), ast.Yield | ast.YieldFrom)


def _can_leave(node: ast.stmt) -> bool:
    ways = ast.Return | ast.Break | ast.Continue | ast.Yield | ast.YieldFrom
    return any(isinstance(each, ways) for each in ast.walk(node))


def _runs_in_the_compiler(node: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Such a function is not called at all when Triton finds a kernel in its cache."""
    return any(ast.unparse(each).endswith("constexpr_function") for each in node.decorator_list)


def _is_error(node: ast.stmt) -> bool:
    """`raise`, `assert False` or `tl.static_assert(False)`."""
    match node:
        case ast.Raise():
            return True
        case ast.Assert(test=ast.Constant(value=value)):
            return not value
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="static_assert"), args=[ast.Constant(value=value), *_])):
            return not value
    return False
