"""Watches Triton, where it is installed, and decides which configuration each autotuned kernel runs with."""

import contextvars
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from ..core.configurations import Offer, spread, tiling
from .choice import OTHER_THAN, Choice
from .interpreter import failed_static_assert, watch_interpreter

_UNFIT_ALONE, _AT_ONCE = 2, 6
"""Once so many configurations have not fitted, most will not, and the next are compiled so many at a time."""


class TritonHooks:
    def __init__(self, announce: Callable[[str, str], None] = lambda *_: None) -> None:
        """`announce` hears of each kernel and configuration before it is launched, since a launch may never return."""
        self.interpreted, self._announce = False, announce
        self._unfit: set[tuple[object, ...]] = set()
        self._compiled: set[Any] = set()
        self.is_tuning = False
        """Whether an autotuner is timing a configuration."""
        self._undo = ExitStack()
        self.begin({}, Choice())
        if interpreter := sys.modules.get("triton.runtime.interpreter"):
            self._keep(interpreter.GridExecutor, "__call__")
            watch_interpreter(interpreter, lambda: setattr(self, "interpreted", True))
        if autotuner := sys.modules.get("triton.runtime.autotuner"):
            self._keep(autotuner.Autotuner, "run", "_bench")
            self._watch(autotuner.Autotuner)

    def close(self) -> None:
        """Leaves Triton as it was found."""
        self._undo.close()

    def _keep(self, owner: object, *names: str) -> None:
        for name in names:
            self._undo.callback(setattr, owner, name, getattr(owner, name))

    def begin(self, pinned: Mapping[str, str], choice: Choice) -> None:
        self.pinned, self.choice = pinned, choice
        self.chosen: dict[str, str] = {}
        self.offers: dict[str, Offer] = {}
        self._namesakes: dict[str, dict[tuple[str, int], int]] = {}

    def _name(self, tuner: Any) -> str:
        """Its function's. Where kernels share that, the second to be launched in a request is `name (2)`."""
        name, code = tuner.base_fn.__name__, tuner.base_fn.__code__
        places = self._namesakes.setdefault(name, {})
        number = places.setdefault((code.co_filename, code.co_firstlineno), len(places) + 1)
        return f"{name} ({number})" if number > 1 else name

    def _watch(self, kind: Any) -> None:
        # The newest hooks alone apply.
        run, bench = (getattr(method, "unwatched", method) for method in (kind.run, kind._bench))

        def watched_run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            return self._run(run, tuner, args, kwargs) if len(tuner.configs) > 1 else run(tuner, *args, **kwargs)

        def watched_bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
            if self.choice.threads > 1 and tuner not in self._compiled:
                self._compiled.add(tuner)
                with suppress(Exception):
                    _compile_all(tuner, tuner.prune_configs(kwargs), args, kwargs, self.choice.threads)
            self._note(tuner, config)
            self.is_tuning = True
            try:
                return bench(tuner, *args, config=config, **kwargs)
            finally:
                self.is_tuning = False

        vars(watched_run)["unwatched"], vars(watched_bench)["unwatched"] = run, bench
        kind.run, kind._bench = watched_run, watched_bench

    def _run(self, run: Callable[..., Any], tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        configs, offers = tuner.configs, list(self._offers(tuner, args, kwargs))
        self._compiled.discard(tuner)
        try:
            for number, offer in enumerate(offers):
                if number % _AT_ONCE == _UNFIT_ALONE:
                    ahead = [each[0] for each in offers[number : number + _AT_ONCE] if len(each) == 1]
                    _compile_all(tuner, ahead, args, kwargs, _AT_ONCE)
                tuner.configs = offer
                if len(offer) == 1:
                    self._note(tuner, offer[0])
                try:
                    launched = run(tuner, *args, **kwargs)
                except Exception as error:
                    if offer is offers[-1] or not _is_unfit(error):
                        raise
                    self._unfit.add((tuner, self.choice, offer[0]))
                    name = self._name(tuner)
                    if known := self.offers.get(name):
                        self.offers[name] = replace(known, unfit=known.unfit | {str(offer[0])})
                else:
                    self._note(tuner, tuner.best_config)
                    return launched
        finally:
            tuner.configs = configs

    def _note(self, tuner: Any, config: Any) -> None:
        self.chosen[self._name(tuner)] = text = str(config)
        self._announce(self._name(tuner), text)

    def _offers(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[list[Any]]:
        """What to let the tuner choose from, in turn. None holds a configuration that tuning would have ruled out."""
        name, choice = self._name(tuner), self.choice
        pin = self.pinned.get(name, "")
        if choice.tune and not pin:
            yield tuner.configs
            return
        allowed = tuner.configs
        with suppress(Exception):  # without a GPU, pruning may fail to ask about one
            tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
            allowed = list(tuner.prune_configs(kwargs)) or allowed
        texts, source = {str(config): config for config in allowed}, _source_hash(tuner.base_fn)
        self.offers[name] = replace(self.offers.get(name, Offer(source, ())), configurations=tuple(texts))
        if pin:
            yield from ([config] for config in allowed if str(config) == pin)
            allowed = [config for config in allowed if f"{OTHER_THAN}{config}" != pin] or allowed
        if choice.tune and not pin.startswith(OTHER_THAN):
            yield tuner.configs
            return
        if choice.seed is not None:
            # By their text, so that two versions of a kernel agree even where their lists are in another order.
            usable = frozenset(text for text in texts if OTHER_THAN + text != pin) or frozenset(texts)
            new = frozenset(text for text in usable if (name, source, text) not in choice.tried) or usable
            order = spread(new, choice.seed, name)
            start = choice.rank % len(order)
            allowed = [texts[text] for text in (*order[start:], *order[:start], *sorted(usable - new))]
        if pin:  # if it does not fit, its tiles and warps may with other stages
            allowed = sorted(allowed, key=lambda each: tiling(str(each)) != tiling(pin))
        yield from ([config] for config in sorted(allowed, key=lambda each: (tuner, choice, each) in self._unfit))


@cache
def _source_hash(function: Callable[..., Any]) -> str:
    with suppress(OSError, TypeError):
        return hashlib.sha256(inspect.getsource(function).encode()).hexdigest()[:16]
    return ""


def _is_unfit(error: Exception) -> bool:
    """Whether the autotuner would pass over a configuration that raises this."""
    runtime, compiler = import_module("triton.runtime.errors"), import_module("triton.compiler.errors")
    kinds = runtime.OutOfResources, runtime.PTXASError, compiler.CompileTimeAssertionFailure
    return isinstance(error, kinds) or failed_static_assert(error)


def _compile_all(tuner: Any, configs: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any], threads: int) -> None:
    """Side by side, where the autotuner would compile one after another. It meets any error again by itself."""

    def compile_them() -> None:
        with ThreadPoolExecutor(threads) as pool, import_module("triton").AsyncCompileMode(pool, ignore_errors=True):
            for config in configs:
                keywords = kwargs | config.all_kwargs()
                if config.pre_hook:
                    config.pre_hook(tuner.nargs | keywords)
                tuner.fn.run(*args, **keywords | {"warmup": True})

    with suppress(Exception):
        contextvars.copy_context().run(compile_them)
