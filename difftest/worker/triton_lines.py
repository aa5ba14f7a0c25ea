"""The lines that Triton compiles for a launch, and dry runs, in which a launch compiles and runs nothing.

Lines are noted as the front end visits each statement. The locations in its IR would leave out those that make no
operation, such as `a = b`, and after a cache hit they name whichever copy of the file was compiled first.
"""

import ast
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ..core.lines import Lines, by_file, digest
from .own_code import is_tool

_CACHED = "difftest-lines.json"


@dataclass(frozen=True)
class Launch:
    """One specialization of a kernel, as `triton.compile` takes it."""

    source: Any
    target: Any
    options: dict[str, Any]

    def compile(self) -> None:
        import_module("triton").compile(self.source, target=self.target, options=self.options)

    def lines(self) -> Lines:
        """From Triton's cache if they are there and no file has changed, or else from its front end.

        Files are cached by their paths from the kernel's own, so that every checkout of it shares them.
        """
        source, own = self.source, str(self.source.fn.fn.__code__.co_filename)
        constants = {path: getattr(value, "cache_key", value) for path, value in source.constants.items()}
        facts = import_module("triton").__version__, self.target, _digest(own), source.fn.cache_key
        key = hashlib.sha256(repr((facts, source.signature, constants)).encode()).hexdigest()
        folder = import_module("triton.runtime.cache").get_cache_manager(key)
        if path := folder.get_file(_CACHED):
            entries = json.loads(Path(path).read_bytes())
            saved = {os.path.normpath(os.path.join(own, file)): entry for file, entry in entries.items()}
            if all(_digest(file) == seen for file, (seen, _) in saved.items()):
                return {file: frozenset(numbers) for file, (_, numbers) in saved.items()}
        lines = self._front_end()
        entries = {os.path.relpath(file, own): [_digest(file), sorted(numbers)] for file, numbers in lines.items()}
        folder.put(json.dumps(entries), _CACHED, binary=False)
        return lines

    def _front_end(self) -> Lines:
        ir = import_module("triton._C.libtriton").ir
        backend = import_module("triton.compiler").make_backend(self.target)
        options, context = backend.parse_options(self.options), ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options)
        with _visits() as visited:
            self.source.make_ir(self.target, options, functions, backend.get_module_map(), context)
        return by_file(visited)


@contextmanager
def watching(launched: Callable[[Any], None]) -> Iterator[None]:
    """Meanwhile `launched` is given each compiled kernel that is launched. Afterwards a launch costs what it did."""
    kind = import_module("triton.compiler").CompiledKernel
    plain = kind.run

    def run(kernel: Any) -> Any:
        launcher = plain.fget(kernel)
        if kernel.function is not None:  # or it did not fit the device
            launched(kernel)
        return launcher

    kind.run = property(run)
    try:
        yield
    finally:
        kind.run = plain


def launch_of(kernel: Any) -> Launch | None:
    """None for a kernel that was compiled from IR, or that torch generated."""
    if not hasattr(kernel.src, "fn") or is_tool(kernel.src.fn.__module__):
        return None
    return Launch(kernel.src, kernel.metadata.target, kernel.metadata._asdict())


def dry(skipped: Callable[[Launch], None]) -> AbstractContextManager[Any]:
    """Meanwhile a kernel that this process has not compiled yet is neither compiled nor launched."""

    def skip(
        kernel: Any, _: Any, signature: Any, device: Any, constants: Any, options: Any, attrs: Any, *__: Any
    ) -> None:
        if not is_tool(kernel.__module__):
            source = kernel.ASTSource(kernel, signature, constants, attrs)
            skipped(Launch(source, kernel.device_caches[device][2], vars(options)))

    return patch.object(import_module("triton").JITFunction, "_do_compile", skip)


@contextmanager
def _visits() -> Iterator[set[tuple[str, int]]]:
    kind = import_module("triton.compiler.code_generator").CodeGenerator
    visit, both_arms = kind.visit, kind.visit_then_else_blocks
    visited: set[tuple[str, int]] = set()
    returned: set[Any] = set()
    """The front end goes on past a `return` under a constant condition, though nothing after it is kept."""
    other_arms: set[ast.AST] = set()

    def noting_visit(generator: Any, node: Any) -> Any:
        if not isinstance(node, ast.stmt) or not hasattr(node, "lineno") or is_tool(generator.jit_fn.__module__):
            return visit(generator, node)
        if node in other_arms:
            returned.discard(generator)
        if generator not in returned and not isinstance(node, ast.FunctionDef):
            visited.add((generator.file_name, generator.begin_line + node.lineno))
        result = visit(generator, node)
        if isinstance(node, ast.Return):
            returned.add(generator)
        return result

    def noting_both_arms(generator: Any, node: ast.If, *rest: Any) -> Any:
        if generator in returned:
            return both_arms(generator, node, *rest)
        other_arms.update(node.orelse[:1])
        result = both_arms(generator, node, *rest)
        returned.discard(generator)
        return result

    with patch.multiple(kind, visit=noting_visit, visit_then_else_blocks=noting_both_arms):
        yield visited


@cache
def _digest(file: str) -> str:
    try:
        return digest(Path(file).read_bytes())
    except OSError:
        return ""
