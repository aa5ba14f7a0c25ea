"""A worker's main loop: load one target, then answer for one case after another."""

import faulthandler
import gc
import os
import pickle
import platform
import select
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from ..core.backend import Backend
from ..core.declare import ATTRIBUTE, Declaration
from ..core.errors import DomainError, NoOperator, Unavailable, UsageError, one_line
from ..core.settings import Settings
from ..core.signature import inspect_kernel
from ..core.verdict import NO_MEMORY, Verdict, failed
from ..operators import OPERATORS, SHIPPED, operator_of
from ..operators.defined.cost import outline_for
from ..operators.record import DefinitionError
from ..project.targets import Target
from ..references.gpu import switch
from ..strategies.case import Case
from ..strategies.varied import from_texts
from . import poisoned_allocator
from .caller import out_of_memory
from .case_runner import CaseRunner
from .gpus import sleep_while_waiting
from .interpreter import prepare_interpreter
from .opened import Opened
from .own_code import OwnCode, compiles_triton
from .phases import Phases
from .room import room_for

_MOST_CACHED_BYTES = 3 * 2**30
_SMALL_CASE_SECONDS = 0.01
"""A case that ends sooner has not taken gigabytes from the driver, and asking about memory would slow it."""
_AWAKE_SECONDS = 0.001
_SET_BY_NURSERY = ("TRITON_INTERPRET", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def serve(pipe: Connection, notes: int, device: str) -> None:
    faulthandler.enable(all_threads=False)
    phases = Phases(notes)
    target, settings, environment = pipe.recv()
    for name in set(os.environ) - set(environment) - set(_SET_BY_NURSERY):
        del os.environ[name]
    os.environ.update(environment)
    os.chdir(target.folder)
    opened = Opened()
    try:
        function = _loaded(target, device, phases)
        backend = describe(function, target, settings, device)
        case_runner = CaseRunner(function, backend, settings, phases, OwnCode(target, function))
    except (UsageError, DomainError, Unavailable) as error:
        _reply(pipe, error)
        return
    if device != "cpu" and any(backend.compile_settings(settings)):
        sleep_while_waiting(torch.cuda.current_device())
    _reply(pipe, (backend, None if device == "cpu" else str(torch.cuda.get_device_properties(device).uuid)))
    while True:
        if device != "cpu":
            _stay_awake(pipe)
        try:
            request = pipe.recv()
        except EOFError:
            return
        if request in ("sources", "opened"):
            _reply(pipe, _sources() if request == "sources" else opened.files())
            continue
        started = time.monotonic()
        with switch.using(settings.oracle == "fused" and device != "cpu"):
            try:
                verdict = _examine(case_runner, *request)
            except DefinitionError as error:
                _reply(pipe, error)
                continue
        large = request[1] == "release" or (request[1] != "lap" and time.monotonic() - started > _SMALL_CASE_SECONDS)
        if verdict.status != "passed" and not verdict.fatal and (fault := _device_fault(device)):
            verdict = failed("crash", fault, verdict.problems[0].detail if verdict.problems else "", fatal=True)
        elif large and device != "cpu" and _reserved_bytes() > _MOST_CACHED_BYTES:
            torch.cuda.empty_cache()
        _reply(pipe, verdict)


def _reply(pipe: Connection, body: Any) -> None:
    pipe.send_bytes(pickle.dumps(body))  # `send` takes longer to set up its pickler than to send


def _stay_awake(pipe: Connection) -> None:
    """The next case mostly comes at once, and waking from sleep can take a tenth as long as a small one does."""
    watch, until = select.poll(), time.monotonic() + _AWAKE_SECONDS
    watch.register(pipe, select.POLLIN)
    while not watch.poll(0) and time.monotonic() < until:
        os.sched_yield()


def _examine(case_runner: CaseRunner, case: Case, job: str, *rest: Any) -> Verdict:
    # Other workers share a GPU, and soon give their memory back.
    space, device = case_runner.backend.space, case_runner.backend.device
    for pause in (0,) if job in ("lap", "release") or device == "cpu" or space.is_far(case) else (1, 3, 0):
        try:
            with room_for(space, case, device):
                return case_runner.examine(case, job, *rest)
        except DefinitionError:
            raise
        except Exception as error:
            if not out_of_memory(error):
                return Verdict("unverified", reason=f"the checker failed: {one_line(error)}")
        gc.collect()  # the kernel's own objects may hold its tensors in a cycle
        torch.cuda.empty_cache()
        case_runner.caller.fence.reclaim()
        case_runner.caller.fence.release()
        time.sleep(pause)
    return Verdict("unverified", reason=NO_MEMORY)


def _reserved_bytes() -> int:
    """`torch.cuda.memory_reserved`, which first flattens and sorts all the statistics."""
    return int(torch.cuda.memory_stats_as_nested_dict()["reserved_bytes"]["all"]["current"])


def _sources() -> dict[str, str]:
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {
        name: os.path.abspath(file) for name, file in files.items() if isinstance(file, str) and os.path.isfile(file)
    }


def _loaded(target: Target, device: str, phases: Phases) -> Callable[..., Any]:
    """Most built-in backends turn out to be missing. They are spared a GPU context, which is slow to make."""
    index = torch.device(device).index or 0
    if device == "cpu":
        prepare_interpreter()
    elif index >= torch.cuda.device_count():
        raise Unavailable(
            f"there is no device {device}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
        )
    elif index or not target.built_in:
        _enter(device)
    with phases.kernel():
        function = target.load(device)
    if device != "cpu":
        _enter(device)
    return function


def _enter(device: str) -> None:
    try:
        torch.cuda.set_device(torch.device(device).index or 0)
        torch.cuda.synchronize()
    except RuntimeError as error:
        raise Unavailable(f"{device} cannot be used: {str(error).splitlines()[0]}") from None


def _device_fault(device: str) -> str | None:
    """After an illegal access, every later call on the device fails too."""
    try:
        if device != "cpu":
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def describe(function: Callable[..., Any], target: Target, settings: Settings, device: str) -> Backend:
    declared = getattr(function, ATTRIBUTE, None) or Declaration()
    op = declared.op or settings.op
    if op is None:
        choices = (*OPERATORS, *SHIPPED, "file.py:function")
        raise NoOperator(f"say what {target.text} computes, with --op {' or '.join(choices)}.")
    name = target.text if target.built_in or target.plug_in else declared.name or target.text
    operator = operator_of(op)
    vary = {**declared.vary, **from_texts(settings.vary)}
    keywords, warnings, options, defaulted = inspect_kernel(
        function, name, op, operator.positional, operator.keywords, list(vary), operator.features
    )
    environment = {
        "device": f"CPU ({platform.machine()})" if device == "cpu" else torch.cuda.get_device_name(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if triton := sys.modules.get("triton"):  # ROCm builds of torch install it under other names
        environment["triton"] = triton.__version__
    if torch.version.hip:
        environment["rocm"] = torch.version.hip
    memory = None if device == "cpu" else torch.cuda.get_device_properties(device).total_memory
    lacking = () if poisoned_allocator.SUPPORTED else ("fresh",)
    if lacking:
        warnings += (
            "poisoning new memory, and seeing a write past a result that the kernel allocates, need torch 2.9",
        )
    home = "cpu" if settings.judge_on_cpu else device
    outline = outline_for(operator, home) if operator.outline else None
    return Backend(
        name,
        op,
        declared,
        keywords,
        warnings,
        device,
        memory,
        environment,
        lacking,
        compiles_triton(),
        outline,
        vary={option: vary[option] for option in options},
        lacking_options=tuple(option for option in vary if option not in options),
        defaulted=defaulted,
    )
