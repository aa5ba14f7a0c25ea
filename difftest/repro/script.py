"""Writes a case as a Python file that needs only torch and the kernel. Users' text enters it only through `repr`."""

import base64
import inspect
import textwrap
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backends import BUILT_IN
from ..core.backend import Backend
from ..core.errors import UsageError
from ..core.settings import Settings
from ..core.verdict import Problem, Verdict
from ..operators.tensors import values
from ..project.targets import Target
from ..references.float64 import in_float64
from ..strategies.case import Case
from ..strategies.layouts import bits
from ..strategies.noise import Noise, narrowed
from ..worker import unmapped
from ..worker.call import Call, companions, earlier_steps
from ..worker.copies import copied_axis
from .function_source import function_source
from .kernel_source import kernel_source

MAX_DATA_BYTES = 8 * 2**20

_NORMAL = '''\
def normal(name, seed, lengths, heads, channels):
    """Bell-shaped noise with the same bits on every machine."""

    def mix(x):
        x = (x ^ (x >> 30) & 2**34 - 1) * -0x40A7B892E31B1A47
        x = (x ^ (x >> 27) & 2**37 - 1) * -0x6B2FB644ECCEEE15
        return x ^ (x >> 31) & 2**33 - 1

    step, rows = -0x61C8864680B583EB, []
    for i, n in enumerate(lengths):
        stream = mix(torch.tensor(i + (seed << 24) + 1) * step)
        rows.append(stream + (torch.arange(n) + (zlib.crc32(name) << 30)) * step)
    x = mix(mix(torch.cat(rows))[:, None] + torch.arange(heads) * step)
    x = mix(x[..., None] + torch.arange(1, channels + 1) * step)
    return (sum(x >> n & 0xFFFF for n in (0, 16, 32, 48)) - 2 * 0xFFFF).float() * (7 / 2**18)
'''

_STORED = """\
def stored(index, dtype):
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(DATA[index]))), dtype=dtype)
"""

_STRIDED = '''\
def strided(x, size, strides, offset, fill):
    """`x` inside a larger buffer that holds `fill`."""
    view = torch.full((size,), float(fill), dtype=x.dtype, device=x.device).as_strided(x.shape, strides, offset)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    view[once] = x[once]
    return view.detach()
'''

_FENCED = '''\
def fenced(x, side, aligned):
    """A copy of `x` with unmapped memory on that side."""
    if not x.numel():
        return x
    memory, width = memory_of(x.device), x.element_size()
    unit = memory.boundary if aligned else 16
    lead, reach = x.data_ptr() % unit, 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride()))
    size = -(-(lead + reach * width) // unit) * unit
    block = -(-size // memory.granule) * memory.granule
    whole = x.new_empty(0).set_(storage_at(memory.map(block) + (block - size if side == "end" else 0), size, x.device))
    whole[lead // width :][:reach] = x.as_strided((reach,), (1,))
    return whole.as_strided(x.shape, x.stride(), lead // width).detach()
'''

_PINNED = '''\
def pin(tuning):
    """Has each autotuned Triton kernel run with the configuration that it had."""
    from triton.runtime.autotuner import Autotuner

    namesakes = {}

    def pinned(tuner, *args, run=Autotuner.run, **kwargs):
        name, code = tuner.base_fn.__name__, tuner.base_fn.__code__
        places = namesakes.setdefault(name, {})
        number = len(tuner.configs) > 1 and places.setdefault((code.co_filename, code.co_firstlineno), len(places) + 1)
        configs, wanted = tuner.configs, tuning.get(f"{name} ({number})" if number > 1 else name)
        tuner.configs = [config for config in configs if str(config) == wanted][:1] or configs
        try:
            return run(tuner, *args, **kwargs)
        finally:
            tuner.configs = configs

    Autotuner.run = pinned
'''

_RUN = """\
def run(function, tensors, options, leaves, between=lambda: None):
    for name in leaves:
        tensors[name].requires_grad_()
    given = options | tensors
    returned = function(given)
    returned = returned() if callable(returned) else returned
    returned = returned if isinstance(returned, (tuple, list)) else [returned]
    results = {{n: given[n] for n in {results} if n in given}}
    results |= {{n: x for n, x in zip({outputs}, returned) if x is not None}}
    between()
    if leaves and any(x.requires_grad for x in results.values()):
        through = [(results[n], tensors[d]) for n, d in {incoming} if n in results]
        outputs, incoming = zip(*through)
        grads = torch.autograd.grad(outputs, [tensors[n] for n in leaves], incoming, materialize_grads=True)
        results |= {{{gradients}[name]: grad for name, grad in zip(leaves, grads)}}
    return results
"""


@dataclass
class Writer:
    target: Target
    backend: Backend
    settings: Settings
    case: Case
    before: Sequence[Case]
    verdict: Verdict

    def text(self, sanitized: bool = False) -> str:
        """For a sanitizer, each dense tensor gets an allocation of its own size, and the results are not judged."""
        self._copies = self.backend.space.copies(self.case)
        if self._copies > 1 and self._wrong_value:
            raise UsageError("a script cannot judge the values of a case whose batch is copied.")
        self._data: list[str] = []
        self._sanitized = sanitized
        case, backend = self.case, self.backend
        others = (
            companions(case, backend, backend.domain(self.settings), self.settings) if case.calls == "paired" else []
        )
        steps = earlier_steps(case, backend, backend.domain(self.settings), self.settings)
        refilled = [backend.operator.numerics.companion(case)] if case.calls == "refill" else []
        cases = (*self.before, *others, *steps, *refilled, case)
        calls = [Call(print, replace(backend, device="cpu"), each, values(each)) for each in cases]
        inputs = ["\n".join(self._inputs(index, call)) + "\n" for index, call in enumerate(calls)]
        call, operator = calls[-1], calls[-1].operator
        incoming = [(name, gradient) for name, gradient in call.incoming.items() if name in call.wanted]
        gradients = {name: operator.gradients[name] for name in call.leaves}
        body = "".join(inputs)
        helpers = [
            text for word, text in (("normal(", _NORMAL), ("stored(", _STORED), ("strided(", _STRIDED)) if word in body
        ]
        problem = self.verdict.problems[0].message if self.verdict.problems else "passes"
        # A process that died has not said whether it was interpreting.
        interprets = self.verdict.interpreted or (backend.device == "cpu" and "triton" in backend.environment)
        parts = [
            "".join(
                f"# {line}\n"
                for line in textwrap.wrap(
                    ascii(f"{backend.space.describe(case)}: {problem}".replace("±", "+-"))[1:-1], 110
                )
            )
            + f"# Seen with {backend.environment!a}\nimport base64, importlib, os, runpy, sys, zlib\n\nimport torch\n\n"
            + f"DEVICE = {backend.device!r}\n"
            + 'os.environ.setdefault("TRITON_INTERPRET", "1")\n' * interprets
            + kernel_source(self.target, with_options=bool(self._options)),
            *helpers,
            *([inspect.getsource(unmapped), _FENCED] if "fenced(" in body else []),
            *([_PINNED] if self.verdict.tuning else []),
            *inputs,
            function_source(call.numerics.plain),
            *([function_source(in_float64)] if call.numerics.widens_plain else []),
            _RUN.format(results=operator.results, outputs=operator.outputs, gradients=gradients, incoming=incoming),
            "\n".join(self._main(calls, bool(others), len(steps))) + "\n",
        ]
        data = "".join(f"    {chunk!r},\n" for chunk in self._data)
        return "\n\n".join(parts) + (f"\n\nDATA = [\n{data}]\n" if data else "") + "\nmain()\n"

    @property
    def _wrong_value(self) -> Problem | None:
        """A stray write often comes with one, which needs no guard to be seen."""
        return next((each for each in self.verdict.problems if each.index is not None), None)

    @property
    def _options(self) -> tuple[str, ...]:
        """The kernel's own options to pass. A built-in backend's short script has their plain values in it."""
        cases, vary = (*self.before, self.case), self.backend.vary
        plain = all(case[name] == values[0] for case in cases for name, values in self.backend.declared.vary.items())
        is_short = self.target.built_in and BUILT_IN[self.target.text].script
        return () if is_short and plain and vary.keys() == self.backend.declared.vary.keys() else (*vary,)

    def _inputs(self, index: int, call: Call) -> Iterator[str]:
        yield f"def inputs_{index}():"
        used = [gradient for name, gradient in call.incoming.items() if name in call.wanted]
        names = [name for name in call.values if name in used or name not in call.incoming.values()]
        plain = values(call.case)
        for name in names:
            yield from (f"    {line}" for line in self._tensor(name, plain[name], call))
        poisoned = [name for name in names if _holds_more(call.values[name], plain[name])]
        for name in poisoned:
            yield from (f"    held_{line}" for line in self._bits(name, call.values[name]))
        yield f"    values = dict({', '.join(f'{name}={name}' for name in names)})"
        yield "    tensors = dict("
        for name in names + call.buffers:
            placed, order = call.placed[name], call.order(name)
            source = name if name in names else f"torch.zeros({call.shapes[name]}, dtype={placed.view.dtype})"
            source = f"held_{name}" if name in poisoned else source
            if call.operator.specs[name].role == "index" and not call.values[name].equal(plain[name]):
                source = f"({source} + {int((call.values[name] - plain[name]).max())})"  # as `renumbered` moves it
            source += (f".permute{tuple(order)}" if order else "") + ".to(DEVICE)"
            view = placed.view
            if (
                placed.whole is None
                and view.is_contiguous()
                and (self._sanitized or not (placed.poison or view.storage_offset()))
            ):
                yield f"        {name}={source}.clone(memory_format=torch.contiguous_format),"
            else:
                memory = len(placed.buffer), view.stride(), view.storage_offset(), str(placed.poison)
                whole = "" if placed.whole is None else f".as_strided({list(placed.whole.shape)}, {view.stride()}, 0)"
                yield f"        {name}=strided({source}, {', '.join(map(repr, memory))}){whole},"
        yield "    )"
        if call.case is self.case and self._copies > 1:
            yield from (f"    {line}" for name in names + call.buffers for line in self._copied(name, call))
        elif call.case.fence != "off" and not self._sanitized:
            for name in (name for name in names + call.buffers if call.placed[name].whole is None):
                fenced = f"fenced(tensors[{name!r}], {call.case.fence!r}, aligned={call.placed[name].aligned})"
                yield f"    tensors[{name!r}] = {fenced}"
        options = call.options | {name: call.case[name] for name in self._options}
        yield f"    return values, tensors, {options!r}, {list(call.leaves)!r}"

    def _copied(self, name: str, call: Call) -> Iterator[str]:
        x, count = f"tensors[{name!r}]", self._copies
        if call.operator.specs[name].role == "index" and call.operator.space.joins(self.case):
            yield f"{x} *= {count}"
        elif call.operator.specs[name].role == "index":
            yield f"{x} = torch.cat([{x}[:1], {x}.diff().repeat({count})]).cumsum(0).to({x})"
        elif (axis := copied_axis(call.operator, self.case, name)) is not None:
            yield f"{x} = torch.cat([{x}] * {count}, {call.order(name)[axis] if call.order(name) else axis})"

    def _tensor(self, name: str, tensor: Tensor, call: Call) -> Iterator[str]:
        """Plain noise is written as a formula, with any constant channel set after it; anything else as its bits."""
        if tensor.numel() <= 32 and bool(tensor.float().isfinite().all()):
            yield f"{name} = torch.tensor({tensor.tolist()}, dtype={tensor.dtype})"
            return
        case, axes = call.case, call.operator.axes(name)
        length = case[axes[-3].field] if len(axes) > 2 and axes[-3].kind == "positions" else ()
        lengths = list(length) if isinstance(length, tuple) else [length] * tensor.shape[:-3].numel()
        wide = tensor.is_floating_point() and tensor.element_size() > 1
        if wide and lengths and sum(lengths) == tensor.shape[:-2].numel():
            noise = narrowed(Noise(case.seed, lengths).normal(name, *tensor.shape[-2:]), tensor.dtype).view_as(tensor)
            rows = tensor.flatten(0, -2)
            changed = (noise != tensor).flatten(0, -2).any(0).nonzero().flatten().tolist()
            if len(changed) <= 2 and all(bool((rows[:, channel] == rows[0, channel]).all()) for channel in changed):
                formula = f"normal({name.encode()!r}, {case.seed}, {lengths}, {tensor.shape[-2]}, {tensor.shape[-1]})"
                yield f"{name} = {formula}.to({tensor.dtype}).view{tuple(tensor.shape)}"
                yield from (f"{name}[..., {channel}] = {rows[0, channel].item()}" for channel in changed)
                return
        yield from self._bits(name, tensor)

    def _bits(self, name: str, tensor: Tensor) -> Iterator[str]:
        if sum(map(len, self._data)) + tensor.nbytes > MAX_DATA_BYTES:
            raise UsageError(
                f"the case is too large for a script: it would hold over {MAX_DATA_BYTES // 2**20} MiB of data."
            )
        raw = tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()
        self._data.append(base64.b64encode(zlib.compress(raw)).decode())
        yield f"{name} = stored({len(self._data) - 1}, {tensor.dtype}).view({list(tensor.shape)})"

    def _main(self, calls: list[Call], paired: bool, steps: int) -> Iterator[str]:
        call, last = calls[-1], len(calls) - 1
        positional, problem, refills = call.operator.positional, self._wrong_value, self.case.calls == "refill"
        arguments = [f"x[{name!r}]" for name in positional] + [
            f"{name}=x.get({name!r})" for name in (*self.backend.keywords, *self._options)
        ]
        yield "def call(x):"
        yield textwrap.fill(
            f"return kernel({', '.join(arguments)})", 116, initial_indent="    ", subsequent_indent=" " * 8
        )
        yield "\n\ndef main():"
        if self.verdict.tuning:
            yield f"    pin({self.verdict.tuning!a})"
        for index in range(last - paired - steps - refills):
            yield f"    run(call, *inputs_{index}()[1:])"
        yield f"    values, tensors, options, leaves = inputs_{last}()"
        if refills:
            yield f"    _, reused, *rest = inputs_{last - 1}()"
            yield "    run(call, reused, *rest)"
            yield "    for name, x in reused.items():  # new contents at the same addresses"
            yield "        once = tuple(slice(None) if stride else slice(1) for stride in x.stride())"
            yield "        x.detach()[once] = tensors[name][once]"
            yield "    tensors = reused"
        if steps:
            yield f"    updated = {{name: tensors[name] for name in {call.operator.in_place}}}"
            for index in range(last - steps, last):
                yield f"    _, earlier, *rest = inputs_{index}()"
                yield "    run(call, earlier | updated, *rest)"
            for name in call.operator.in_place:
                back = f".permute{tuple(call.order(name))}" if call.order(name) else ""
                yield f"    values[{name!r}] = updated[{name!r}]{back}.to('cpu', copy=True)"
        if self._copies == 1:
            yield f"    originals = {{n: x.clone() for n, x in tensors.items() if n not in {call.operator.results}}}"
        if self.case.poison != "zeros":
            yield "    for size in (2**10, 2**18):  # leave something in the memory that the kernel will allocate"
            dtype = call.numerics.dtype(call.operator.main_result, call.case)
            blank = f"float('{call.placed[positional[0]].poison}'), dtype={dtype}, device=DEVICE"
            yield f"        [torch.full((size,), {blank}) for _ in range(64)]"
        strays = (each.tensor for each in self.verdict.problems if each.kind == "stray_write")
        overrun = next((name for name in strays if name in call.placed and self._copies == 1), None)
        if overrun:
            yield f"    target = tensors[{overrun!r}].detach()"
            yield "    memory = target.new_empty(0, dtype=torch.uint8).set_(target.untyped_storage())"
            yield "    memory_before, target_before = memory.clone(), target.clone()"
        between = f", lambda: run(call, *inputs_{last - 1}()[1:])" if paired else ""
        yield f"    found = run(call, tensors, options, leaves{between})"
        if self._sanitized or self._copies > 1:
            yield from ["    torch.cuda.synchronize()"] * (self.backend.device != "cpu")
            return
        if overrun:
            yield "    once = tuple(slice(None) if stride else slice(1) for stride in target.stride())"
            yield "    written, target[once] = target.clone(), target_before[once]"
            yield f"    assert memory.equal(memory_before), {f'the kernel wrote outside {overrun}'!r}"
            yield "    target[once] = written[once]"
        yield "    for name, x in originals.items():"
        yield "        words = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]"
        yield "        assert x.view(words).equal(tensors[name].view(words)), f'the kernel changed {name}'"
        if problem is None or problem.index is None:
            yield "    print({name: (tuple(x.shape), x.dtype, x.float().norm().item()) for name, x in found.items()})"
            return
        order = call.order(problem.tensor)
        yield "    wide = {name: x.double() if x.is_floating_point() else x for name, x in values.items()}"
        fixed = call.numerics.plain_options(self.backend.declared)
        taken = call.numerics.plain_parameters([*call.values, *call.options, *fixed], self.backend.declared)
        plain, given = call.numerics.plain.__name__, f"{{name: x[name] for name in {taken}}}"
        exact = f"in_float64({plain}, {given})" if call.numerics.widens_plain else f"{plain}(**{given})"
        yield f"    exact = lambda x: {exact}"
        yield f"    expected = run(exact, wide, options | {fixed}, leaves)[{problem.tensor!r}].detach()"
        yield f"    found = found[{problem.tensor!r}].detach().cpu()" + (f".permute{tuple(order)}" if order else "")
        if any(call.values[name].shape != x.shape for name, x in values(call.case).items()):
            yield "    found = found[tuple(map(slice, expected.shape))]  # without the spare tokens"
        yield "    print('largest error:', (found - expected).abs().max().item())"
        yield f"    found, expected = found[{problem.index}].item(), expected[{problem.index}].item()"
        yield f"    rounding = {problem.bound:.3g}  # the most that rounding can move this element"
        message = f"{problem.tensor}{list(problem.index)} = {{found}}, expected {{expected}}"
        kept = " or str(found) == str(expected)" if problem.bound == 0 else ""  # a NaN may have to stay
        yield f"    assert abs(found - expected) <= rounding{kept}, f{message!r}"


def _holds_more(held: Tensor, plain: Tensor) -> bool:
    """Whether the kernel's tensor has poison that the reference's has not."""
    return held.is_floating_point() and not bits(held).equal(bits(plain))
