"""The fence and graph guards."""

from pathlib import Path

import pytest
import torch

from difftest.core import casefile
from difftest.core.settings import Settings
from difftest.core.verdict import Verdict, failed
from difftest.operators import space_of
from difftest.project.targets import Target
from difftest.repro.replay import replay
from difftest.strategies.common import layout
from difftest.strategies.domain import complete
from difftest.strategies.layouts import place_as
from difftest.worker import unmapped
from difftest.worker.client import Worker
from difftest.worker.fence import Fence
from difftest.worker.locate import Repeat, located
from difftest.worker.poisoned_allocator import PoisonedAllocator

KERNELS = Path(__file__).parents[1] / "data" / "guarded_kernels.py"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SMALL = {"seqlen_q": 4, "seqlen_k": 6, "heads": 2, "kv_heads": 2}
RAGGED = {"seqlen_q": [3, 9], "seqlen_k": [20, 5], "calls": "graph", "poison": "nan"}


def worker(name, device, op="attention"):
    return Worker(Target(f"{KERNELS}:{name}"), Settings(op=op, device=device))


def case(op="attention", **fields):
    return complete(space_of(op), SMALL | fields)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("side", ["end", "start"])
@pytest.mark.parametrize("name", [*layout("q").values, *layout("q").extreme])
def test_a_fenced_input_keeps_its_bits_strides_and_alignment_and_touches_the_fence(name, side, device):
    fence, values = Fence(device), torch.arange(2 * 5 * 3 * 24.0, device=device).view(2, 5, 3, 24).half()
    plain = place_as(case(layout_q=name, poison="nan"), "q", values)
    fenced = fence.around(plain, side, "q")
    view, memory = fenced.view, unmapped.memory_of(fence.device)
    assert view.equal(values) and view.stride() == plain.view.stride() and not fenced.gaps_written()
    unit = memory.boundary if plain.aligned else 16
    assert view.data_ptr() % unit == plain.view.data_ptr() % unit
    end = view.data_ptr() + 2 + 2 * sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
    assert -end % 4096 < unit if side == "end" else view.data_ptr() % 4096 <= 16


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("side", ["end", "start"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32, torch.bool, torch.float8_e4m3fn])
def test_a_fenced_allocation_is_aligned_and_filled_and_its_slack_is_checked(dtype, side, device):
    allocator = PoisonedAllocator(device)
    with allocator.poisoned("finite", side):
        x = torch.empty(7, 3, dtype=dtype, device=device)
    assert x.data_ptr() % (64 if device == "cpu" else 256) == 0 and x.storage_offset() == 0
    assert (x.data_ptr() + x.untyped_storage().nbytes() * (side == "end")) % 4096 == 0
    assert x.float().unique().tolist() == [28672.0 if dtype in (torch.bfloat16, torch.float32) else 0.0]
    x.fill_(1)
    assert allocator.suspicions() == [False]
    x.as_strided((1,), (1,), 21).fill_(1)
    assert allocator.suspicions() == [True]


@pytest.mark.parametrize("device", DEVICES)
def test_a_block_is_used_again_only_when_no_tensor_holds_it(device):
    allocator = PoisonedAllocator(device)

    def made():
        allocator.forget()
        allocator.fence.begin()
        with allocator.poisoned("zeros", "end"):
            return torch.empty(64, device=device)

    kept = made().fill_(5)[:2]
    assert len({made().data_ptr() for _ in range(5)} | {kept.data_ptr()}) == 2 and kept.tolist() == [5, 5]


@pytest.mark.parametrize("device", DEVICES)
def test_idle_blocks_make_room_for_others_and_a_tensor_that_is_too_large_is_named(device, monkeypatch):
    monkeypatch.setattr("difftest.worker.fence._MOST_BYTES", 2**25)
    fence = Fence(device)
    for size in (2**23, 2**22, 2**21):
        held = [fence.allocate(size, "end", 0, str) for _ in range(2**25 // size + 1)]
        assert [each is None for each in held] == [False] * (len(held) - 1) + [True]
        del held
        fence.begin()
    placed = place_as(case(), "q", torch.zeros(2**22, device=device))
    assert fence.around(placed, "end", "q") is placed and fence.missed == "a tensor is over 8 MiB"


def test_a_device_without_fences_is_named_and_keeps_its_inputs(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr("difftest.worker.fence.memory_of", lambda _: unmapped.CudaMemory(0))
    fence, placed = Fence("cpu"), place_as(case(), "q", torch.zeros(4))
    assert fence.around(placed, "end", "q") is placed and fence.missed == "it needs NVIDIA's driver"
    assert fence.allocate(64, "end", 0, str) is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "side", "words"),
    [
        ("reads_past_k", "end", "past the end of `k`, at guarded_kernels.py line"),
        ("reads_before_v", "start", "before the start of `v`"),
        ("reads_past_scratch", "end", "past the end of the int32 [3, 64] that it allocates at guarded_kernels.py"),
        ("launches_past_v", "end", "past the end of `v`, at "),
    ],
)
def test_a_stray_read_faults_and_its_tensor_is_named(name, side, words, device):
    if name.startswith("launches"):
        pytest.importorskip("triton")
    with worker(name, device) as one:
        verdict = one.run(case(fence=side), "explain")
    assert [(each.kind, words in each.message) for each in verdict.problems] == [("crash", True)], verdict
    assert name in verdict.problems[0].detail, verdict


@pytest.mark.parametrize("tensors", [("",), ("`k`", "`v`"), ("`k`", None)])
def test_an_intermittent_fault_names_its_launch_and_no_tensor(tensors):
    trace = "a.py line 3, in f: dv_kernel[grid](\nwrappers.py line 9, in run: return run(*args)"
    fault = failed("crash", "illegal access", trace)
    repeats = iter(Repeat(Verdict("passed"), "`k`", "") if x is None else Repeat(fault, x, "") for x in tensors)
    [problem] = located(failed("crash", "illegal access"), "start", lambda: next(repeats)).problems
    assert problem.message == "illegal access, at a.py line 3, in f: dv_kernel[grid]("


@pytest.mark.parametrize("device", DEVICES)
def test_a_write_past_scratch_fails_with_or_without_a_fence(device):
    with worker("writes_past_scratch", device) as one:
        for side in ("off", "end", "start"):
            [problem] = one.run(case(fence=side)).problems
            assert problem.tensor == "scratch"
            assert problem.message.startswith("the kernel wrote outside the float32 [5] that it allocates at guarded_")


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_that_grows_a_tensor_passes_and_the_report_names_the_guard(checked, device):
    result = checked(f"{KERNELS}:grows_its_workspace", device=device, cases=6, where=("fence=end",), mode="fwd")
    assert result.status == "passed" and any("`fence`" in gap and "resizes" in gap for gap in result.not_checked)


def test_nothing_is_fenced_while_timing_or_when_the_guard_is_skipped():
    with worker("reads_past_k", "cpu") as one:
        assert one.run(case(fence="end"), "time").timing.case["fence"] == "off"
        assert one.backend.domain(Settings(skip_guards=("fence",))).pools["fence"] == ("off",)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "status", "captured"),
    [
        ("capturable", "passed", True),
        ("caches_lengths_by_tensor", "passed", False),
        ("waits_behind_torchs_back", "passed", False),
        ("counts_calls_on_the_host", "failed", True),
    ],
)
def test_a_graph_is_replayed_on_other_lengths_or_named_as_not_checked(name, status, captured):
    with worker(name, "cuda", "attention_varlen") as one:
        assert one.run(case("attention_varlen", **RAGGED | {"calls": "repeat"})).status == "passed"
        for backward, fence in ((False, "off"), (True, "end"), (True, "off")):
            verdict = one.run(case("attention_varlen", **RAGGED, backward=backward, fence=fence))
            assert verdict.status == status, verdict
            assert [*verdict.unguarded] == ([] if captured else ["graph"]), verdict.unguarded
        assert len(one.history) == (3 if name.startswith("waits") else 4), "only a spoilt capture costs a process"


@pytest.mark.parametrize(("name", "tensor"), [("reads_past_k", "k"), ("launches_past_v", "v")])
def test_a_fault_at_a_fence_shrinks_and_replays_and_its_script_faults_too(checked, tmp_path, name, tensor):
    if name.startswith("launches"):
        pytest.importorskip("triton")
    target = f"{KERNELS}:{name}"
    where = ("fence=end", "seqlen_q=1", "seqlen_k=2", "batch=1", "heads=1", "head_dim=64", "contiguous", "calls=once")
    [failure] = checked(target, where=where, mode="fwd", fail_fast=True).failures
    assert failure.shrunk and f"past the end of `{tensor}`" in failure.message
    path = Path(failure.case_file)
    settings = Settings(device="cpu", out=tmp_path)
    result = replay(casefile.load(path), path, Target(target), settings, script=True).result
    assert result.failures[0].message == failure.message and result.notes[-1].endswith("fails too")
