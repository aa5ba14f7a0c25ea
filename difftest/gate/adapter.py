"""Tells a file that only hands its arguments to other modules from one that may be a kernel itself.

A file that is taken for the first kind is lent to the base, where a bug of its own would look old. So doubt says no.
"""

import ast
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

_COMPUTING = (
    *(ast.BinOp, ast.AugAssign, ast.Slice, ast.Compare, ast.If, ast.IfExp, ast.Match, ast.Try),
    *(ast.For, ast.While, ast.comprehension, ast.ClassDef),
)
_REARRANGING = {"transpose", "permute", "contiguous", "detach", "squeeze", "unsqueeze", "flatten", "unflatten", "size"}
_NUMERIC = {"torch", "triton", "numpy", "math", "operator", "random"}
_NUMERIC_BUILT_INS = {"abs", "divmod", "int", "max", "min", "pow", "round", "sum"}


def only_forwards(path: Path) -> bool:
    return text_only_forwards(path.read_bytes())


def text_only_forwards(source: str | bytes) -> bool:
    """Whether it has no arithmetic, slice, branch or loop, calls nothing of torch's, and imports only at its top.

    It may also extend `sys.path`, and have what `_operands` passes over in a function under `difftest.backend`.
    """
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return False
    if any(isinstance(node, ast.Import | ast.ImportFrom) and node not in tree.body for node in ast.walk(tree)):
        return False
    names: dict[str, str] = {}
    code: list[ast.AST] = []
    for statement in tree.body:
        match statement:
            case ast.Import(aliases):
                names |= {(x.asname or _top(x.name)): x.name if x.asname else _top(x.name) for x in aliases}
            case ast.ImportFrom(module, aliases):
                names |= {(x.asname or x.name): f"{module or ''}.{x.name}" for x in aliases}
            case ast.Assign([ast.Name(name)], ast.Attribute(ast.Call(function, [ast.Constant(str(module))]), part)) if (
                _dotted(function, names) == "importlib.import_module"
            ):
                names[name] = f"{module}.{part}"
            case ast.Expr(ast.Call(function)) if _dotted(function, names) in ("sys.path.insert", "sys.path.append"):
                pass
            case ast.FunctionDef(decorator_list=[ast.Call(function)]) if _dotted(function, names) == "difftest.backend":
                code += [statement.args, *_operands(statement.body)]
            case _:
                code.append(statement)
    return not any(_computes(node, names) for each in code for node in ast.walk(each))


def _operands(body: Iterable[ast.stmt]) -> Iterator[ast.AST]:
    """An adapter's code, less `[:2]` on the kernel's results and arguments like `window[0] if window else -1`."""
    for statement in body:
        match statement:
            case ast.Return(
                (ast.Call() as call)
                | ast.Subscript(ast.Call() as call, ast.Constant() | ast.Slice(None, ast.Constant(2), None))
            ):
                arguments = [*call.args, *(each.value for each in call.keywords)]
                yield ast.Call(call.func, [each for each in arguments if not _is_side_of_window(each)], [])
            case _:
                yield statement


def _is_side_of_window(node: ast.expr) -> bool:
    match node:
        case ast.IfExp(ast.Name("window"), ast.Subscript(ast.Name("window"), ast.Constant()), otherwise):
            return _is_literal(otherwise)
    return False


def _computes(node: ast.AST, names: Mapping[str, str]) -> bool:
    match node:
        case ast.Call(function) if imported := _dotted(function, names):
            return _top(imported) in _NUMERIC
        case ast.Call(ast.Attribute(attr=method)):
            return method not in _REARRANGING
        case ast.Call(ast.Name(name)):
            return name in _NUMERIC_BUILT_INS
        case ast.BoolOp(ast.Or(), [ast.Name(), default]):
            return not _is_literal(default)
        case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            return True
        case ast.UnaryOp() | ast.BoolOp():
            return not _is_literal(node)
    return isinstance(node, _COMPUTING)


def _dotted(node: ast.expr, names: Mapping[str, str]) -> str:
    """The full name of something imported, and otherwise nothing."""
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value, names)) and f"{owner}.{node.attr}"
    return names.get(node.id, "") if isinstance(node, ast.Name) else ""


def _top(dotted: str) -> str:
    return dotted.partition(".")[0]


def _is_literal(node: ast.expr) -> bool:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError):
        return False
    return True
