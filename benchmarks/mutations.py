"""One-line changes to the Triton functions of a source file, for mutants.py."""

import ast
import difflib
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest

KINDS = ("edge", "mask", "term", "clamp", "where", "assign", "name", "int32")
_MOVED = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_MASK_PLACE = {"load": 1, "store": 2, "atomic_add": 2}
_CLAMPS = ("minimum", "maximum", "clamp", "min", "max")

Edit = tuple[str, ast.expr | ast.stmt, str]
"""A kind, a node, and the text that takes its place."""


@dataclass(frozen=True, order=True)
class Mutant:
    file: str
    line: int
    kind: str
    before: str
    after: str

    def applied(self, source: str) -> str:
        """No line moves, so Triton's cache still serves the file's other kernels."""
        lines = source.split("\n")
        lines[self.line - 1] = self.after
        return "\n".join(lines)


def drawn(sources: Mapping[str, str], seed: int, functions: str = "") -> list[Mutant]:
    """Every mutant, in an order that the seed fixes. The kinds take turns, or dropped terms would be most of them."""
    chance = random.Random(seed)
    every = sorted({each for file, source in sources.items() for each in mutants(file, source, functions)})
    piles = [[each for each in every if each.kind == kind] for kind in chance.sample(KINDS, len(KINDS))]
    return [each for turn in zip_longest(*(chance.sample(pile, len(pile)) for pile in piles)) for each in turn if each]


def mutants(file: str, source: str, functions: str = "") -> Iterator[Mutant]:
    """Of the `@jit` functions whose names hold a match of the pattern `functions`."""
    lines = source.split("\n")
    for function in ast.walk(ast.parse(source)):
        if not (isinstance(function, ast.FunctionDef) and _is_jit(function) and re.search(functions, function.name)):
            continue
        for node in (node for statement in function.body for node in ast.walk(statement)):
            for kind, part, text in _edits(node, function):
                if part.lineno == part.end_lineno:
                    before = lines[part.lineno - 1].encode()  # columns count bytes
                    after = before[: part.col_offset] + text.encode() + before[part.end_col_offset :]
                    if after != before:
                        yield Mutant(file, part.lineno, kind, before.decode(), after.decode())


def _edits(node: ast.AST, function: ast.FunctionDef) -> Iterator[Edit]:
    match node:
        case ast.Compare(left=left, ops=[sign], comparators=right) if type(sign) in _MOVED:
            yield "edge", node, ast.unparse(ast.Compare(left, [_MOVED[type(sign)]()], right))
        case ast.For(iter=ast.Call(args=[_, end, *_] | [end])):
            yield "edge", end, f"{_atom(end)} - 1"
        case ast.BinOp(left=left, op=ast.BitAnd(), right=right):
            yield from (("mask", node, _atom(kept)) for kept in (left, right))
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() | ast.Mult()):
            yield "term", node, _atom(left)
        case ast.AugAssign(target=target, value=value) if not _is_argument(target, function):
            yield "assign", node, f"{ast.unparse(target)} = {ast.unparse(value)}"
        case ast.Attribute(value=module, attr="int64"):
            yield "int32", node, f"{ast.unparse(module)}.int32"
        case ast.Name(ctx=ast.Load()):
            yield from (("name", node, other) for other in _lookalikes(node, function))
        case ast.Call():
            yield from _call_edits(node)


def _call_edits(call: ast.Call) -> Iterator[Edit]:
    name, arguments = _name_of(call.func), call.args
    keywords = {each.arg: each.value for each in call.keywords}
    if name == "where" and len(arguments) == 3:
        yield "where", call, _atom(arguments[2] if _is_constant(arguments[1]) else arguments[1])
    elif name in _CLAMPS and len(arguments) > 1 and (name not in ("min", "max") or isinstance(call.func, ast.Name)):
        yield from (("clamp", call, _atom(kept)) for kept in arguments[:2] if not _is_constant(kept))
    elif name in _MASK_PLACE:
        place = _MASK_PLACE[name]
        yield from (("mask", mask, "True") for mask in [*arguments[place : place + 1], keywords.get("mask")] if mask)
        if isinstance(axes := keywords.get("boundary_check"), ast.Tuple):
            for dropped in axes.elts:
                yield "mask", axes, ast.unparse(ast.Tuple([axis for axis in axes.elts if axis is not dropped]))


def _lookalikes(name: ast.Name, function: ast.FunctionDef) -> list[str]:
    """The closest of the names that are bound by then, such as `HV` for `H`."""
    bound = {each.arg for each in function.args.args}
    bound |= {each.id for each in _assigned(function) if each.lineno < name.lineno}
    return difflib.get_close_matches(name.id, sorted(bound - {name.id}), 1) if name.id in bound else []


@cache
def _assigned(function: ast.FunctionDef) -> list[ast.Name]:
    return [node for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _is_argument(node: ast.expr, function: ast.FunctionDef) -> bool:
    """Those that change are pointers, and a kernel whose pointer becomes a number does not compile."""
    return any(ast.unparse(node) == each.arg for each in function.args.args) and "program_id" in ast.unparse(function)


def _is_jit(function: ast.FunctionDef) -> bool:
    return any(_name_of(each.func if isinstance(each, ast.Call) else each) == "jit" for each in function.decorator_list)


def _name_of(node: ast.expr) -> str:
    return ast.unparse(node).rpartition(".")[2]


def _is_constant(node: ast.expr) -> bool:
    return not any(isinstance(each, ast.Name) and each.id != "float" for each in ast.walk(node))


def _atom(node: ast.expr) -> str:
    is_atom = isinstance(node, ast.Name | ast.Call | ast.Subscript | ast.Attribute)
    return ast.unparse(node) if is_atom else f"({ast.unparse(node)})"
