import json
import shutil
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from random import Random
from unittest.mock import MagicMock, Mock

import pytest

from difftest.bench.peaks import peak_share
from difftest.bench.run import Request, bench
from difftest.bench.stats import median_interval
from difftest.cli import app
from difftest.core.errors import DomainError, Stopped, UsageError
from difftest.core.known import Known
from difftest.core.record import exit_status
from difftest.core.settings import Settings
from difftest.operators import space_of
from difftest.operators.softmax.dense import Attention
from difftest.project.targets import Target
from difftest.shapes.select import apart, select, select_changed
from difftest.shapes.suites import SUITES, Shape
from difftest.strategies.domain import complete
from difftest.worker import clocks
from difftest.worker.case_runner import CaseRunner
from difftest.worker.client import Worker
from difftest.worker.gpu_lock import DeviceLock
from difftest.worker.serve import describe

CHEATS = Path(__file__).parents[1] / "data" / "cheats.py"


def shape(seqlen=32, **values):
    values = {"dtype": "bfloat16", "seqlen_q": seqlen, "seqlen_k": seqlen, "heads": 2, "kv_heads": 2} | values
    return Shape("own", f"S{seqlen}", complete(space_of("attention"), values), {"seqlen": seqlen})


@pytest.fixture
def measured(tmp_path):
    def run(names, shapes=None, file=CHEATS, device="cpu", say=lambda line: None, shrink=0, **given):
        targets = [Target(name if "." in name else f"{file}:{name}") for name in names.split()]
        settings = Settings(device=device, out=tmp_path, shrink_budget=shrink)
        return bench(targets, settings, Request(shapes or [shape()], **{"seconds": 0.02} | given), say)

    return run


@pytest.mark.slow
def test_backends_are_compared_on_verified_rows(measured):
    record = measured("slow honest", [shape(causal=True)])
    slow, fast = (result.rows[0] for result in record.results)
    assert exit_status(record.results) == 0 and not record.incomplete
    assert 30 <= slow.low_ms <= slow.ms <= slow.high_ms
    assert slow.speedup == 1 and fast.speedup == pytest.approx(slow.ms / fast.ms) and fast.speedup > 2
    assert fast.flops == 2 * 2 * (64 + 64) * (32 * 33 // 2)
    assert fast.gbps == pytest.approx(4 * 32 * 2 * 64 * 2 / fast.ms / 1e6)


@pytest.mark.slow
def test_set_up_is_not_timed_and_may_convert_the_inputs(measured):
    planned, converted = measured("plans_slowly converts_first").results
    assert planned.rows[0].ms < 100 and not planned.notes
    assert converted.status == "passed" and "copies the inputs" in converted.notes[0]


@pytest.mark.slow
def test_a_backward_shape_times_the_backward_pass_alone(measured):
    timed, declined = (r.rows[0] for r in measured("slow_forward no_gradients", [shape(backward=True)]).results)
    assert timed.ms < 50 and timed.flops == 2.5 * 2 * 2 * 128 * 32 * 32
    assert (declined.status, declined.ms) == ("declined", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["remembers_by_query", "answers_in_set_up", "copies_an_answer", "stops_waiting", "wrong_in_one_timed_call"]
)
def test_a_kernel_that_is_right_only_until_it_is_timed_gets_no_time(measured, name):
    [result] = measured(name, [shape(512 if name == "copies_an_answer" else 32, heads=1, kv_heads=1)]).results
    [row] = result.rows
    assert (result.status, row.status, row.ms) == ("failed", "failed", None)
    assert "while being timed" in row.failure.patterns[0]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["contiguous", "broadcast"])
def test_a_cache_of_answers_never_hits(measured, layout):
    assert measured("remembers_by_contents", [shape(layout_k=layout)]).results[0].rows[0].low_ms >= 30


@pytest.mark.slow
def test_a_failing_row_has_a_case_that_is_then_shrunk(measured):
    [result] = measured("drops_a_key_of_long_rows", [shape(128), shape(32)], shrink=60).results
    assert [(row.status, row.ms is None) for row in result.rows] == [("failed", True), ("passed", False)]
    assert result.rows[0].failure.case["seqlen_q"] == 128 and Path(result.rows[0].failure.case_file).exists()
    assert [(each.case["seqlen_q"], each.case["seqlen_k"]) for each in result.failures] == [(1, 101)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "timed"), [(None, False), (("keys!=normal", "betas!=low"), True), (("betas!=low",), False)]
)
def test_a_probe_steps_out_of_a_known_failure_only_if_the_shape_lies_outside_it(where, timed, tmp_path):
    target, case = Target(f"{CHEATS}:wrong_on_alike_keys"), complete(space_of("kda"), {"seqlen": 20})
    known = (Known(target.text, "alike keys", where),) if where else ()
    settings = Settings(device="cpu", out=tmp_path, shrink_budget=0, known=known)
    [result] = bench([target], settings, Request([Shape("own", "T20", case, {})], seconds=0.01), print).results
    assert (result.rows[0].ms is not None) == timed == any("alike keys" in note for note in result.notes)


def test_a_backward_shape_that_varies_is_judged_again_by_the_reference_it_had(monkeypatch):
    target, settings = Target(f"{CHEATS}:varies"), Settings(op="attention", device="cpu", precision="strict")
    function = target.load("cpu")
    case_runner = CaseRunner(function, describe(function, target, settings, "cpu"), settings, Mock(kernel=nullcontext))
    monkeypatch.setattr("difftest.compare.judge._ELEMENTS_AT_ONCE", 1)
    case = shape(backward=True).case
    assert case_runner.examine(case, "hold", {}, {}).status == "passed"
    monkeypatch.setattr(Attention, "reference", None)
    function.gain = 1.5
    case_runner.examine(case, "lap", {}, {"seconds": 0.001})
    monkeypatch.setattr("difftest.worker.case_runner.diagnose", None)
    assert case_runner.examine(case, "release", {}, {}).problems[0].tensor == "out"


@pytest.mark.slow
def test_shapes_that_do_not_fit_are_reported_and_the_run_goes_on(measured):
    [result] = measured("runs_out_of_memory", [shape(128), shape(2**17), shape(32)]).results
    assert [row.status for row in result.rows] == ["too_large", "too_large", "passed"]
    assert result.status == "passed"


@pytest.mark.slow
def test_backends_that_all_ran_out_of_memory_together_are_each_tried_alone(measured):
    assert [result.passed for result in measured("crowded_once crowded_once").results] == [1, 1]


@pytest.mark.slow
def test_resuming_tries_again_what_did_not_fit(measured, tmp_path, monkeypatch):
    (others := tmp_path / "others").touch()
    monkeypatch.setenv("OTHERS", str(others))
    assert measured("crowded_by_others").results[0].rows[0].status == "too_large"
    others.unlink()
    assert measured("crowded_by_others", resume=True).results[0].rows[0].status == "passed"


@pytest.mark.slow
def test_a_run_that_verified_nothing_does_not_pass(measured):
    record = measured("only_wide_heads")
    assert exit_status(record.results) == 3 and "head_dim=128" in record.results[0].reason


@pytest.mark.slow
def test_a_mask_aligned_otherwise_is_another_computation(measured):
    [result] = measured("sdpa.math", [shape(causal=True, seqlen_q=8), shape(16, causal=True)]).results
    assert [row.status for row in result.rows] == ["declined", "passed"]


@pytest.mark.slow
def test_one_query_at_the_end_needs_no_causal_mask(measured):
    shapes = [shape(n, seqlen_k=32, causal=True) for n in (1, 2)]
    [result] = measured("converts_first", shapes).results
    assert [row.status for row in result.rows] == ["passed", "declined"]


@pytest.mark.parametrize(("host_ms", "idle_ms"), [(0.1, 0.5), (1, 1.5), (50, 4)])
def test_the_device_idles_for_as_long_as_the_host_needs_to_queue_a_call(host_ms, idle_ms, monkeypatch):
    torch = MagicMock()
    monkeypatch.setattr(clocks, "torch", torch)
    monkeypatch.setattr(clocks, "time", Mock(perf_counter=count(0, host_ms / 1e3).__next__))
    clock = clocks.DeviceClock()
    for _ in range(4):
        clock.time(Mock(), Mock())
    assert torch.cuda._sleep.call_args.args == (pytest.approx(idle_ms * 2e6),)


@pytest.mark.parametrize(
    ("step_ms", "begun", "idle_ms"), [(6, False, [0.5]), (6, True, [0.5] * 3), (0.2, False, [0.5, 0.3, 0.3])]
)
def test_a_queued_step_stands_in_for_idling(monkeypatch, step_ms, begun, idle_ms):
    torch = Mock()
    torch.cuda.Event.return_value = Mock(elapsed_time=lambda end: step_ms, query=lambda: begun)
    monkeypatch.setattr(clocks, "torch", torch)
    monkeypatch.setattr(clocks, "time", Mock(perf_counter=lambda: 0.0))
    clock = clocks.DeviceClock()
    for _ in range(2):
        torch.cuda._sleep.reset_mock()
        for _ in range(3):
            clock.time(Mock(), Mock())
        assert clock.read() == [step_ms] * 3
    assert [call.args[0] / 2e6 for call in torch.cuda._sleep.call_args_list] == pytest.approx(idle_ms)


@pytest.mark.slow
def test_a_run_resumes_until_its_kernel_changes(measured, tmp_path):
    file, shapes, said = shutil.copy(CHEATS, tmp_path / "mine.py"), [shape(8), shape(16), shape(24)], []

    def interrupt(line):
        if line.startswith("[2/3]"):
            assert len(json.loads((tmp_path / "run.json").read_text())["results"][0]["rows"]) == 1
            raise KeyboardInterrupt

    first = measured("honest", shapes, file, say=interrupt, json=tmp_path / "run.json")
    assert exit_status(first.results) == 130 and "2 of 3" in first.incomplete[0]
    second = measured("honest", shapes, file, say=said.append, resume=True)
    assert [row.ms for row in second.results[0].rows[:2]] == [row.ms for row in first.results[0].rows]
    assert (second.results[0].passed, second.incomplete, len(said)) == (3, [], 2)
    Path(file).write_text(CHEATS.read_text().replace(".to(q.dtype)", ".to(q.dtype) * 2"))
    assert measured("honest", shapes, file, resume=True).results[0].passed == 0


@pytest.mark.slow
def test_a_run_does_not_resume_once_a_file_that_its_kernel_imports_late_has_changed(measured, tmp_path):
    (file := tmp_path / "lazy.py").write_text(
        "def f(q, k, v):\n    from late import honest\n    return honest(q, k, v)"
    )
    shutil.copy(CHEATS, tmp_path / "late.py")
    first, second = (measured("f", file=file, resume=True).results[0].rows[0] for _ in range(2))
    assert first.ms == second.ms is not None
    (tmp_path / "late.py").write_text(CHEATS.read_text().replace(".to(q.dtype)", ".to(q.dtype) * 2"))
    assert measured("f", file=file, resume=True).results[0].rows[0].status == "failed"


def decoding(**values):
    values = {"batch": 2, "seqlen_q": 1, "seqlen_k": 96, "page_size": 16, "dtype": "bfloat16"} | values
    return Shape("own", "decode", complete(space_of("attention_decode"), values), {})


@pytest.mark.slow
def test_a_kernel_that_ignores_its_block_table_gets_no_time_on_pages_in_order(measured):
    sound, blind = measured("decodes ignores_the_table", [decoding()]).results
    assert sound.rows[0].ms and sound.rows[0].case["pages"] == "ordered"
    assert blind.rows[0].status == "failed" and blind.rows[0].failure.case["pages"] == "shuffled"


@pytest.mark.slow
def test_keys_outside_a_window_are_no_traffic(measured):
    [row] = measured("decodes", [decoding(window=True, window_left=7, window_right=0)]).results[0].rows
    q_and_out, keys_and_values, lengths_and_table = 2 * 2 * 64 * 2, 2 * 2 * 8 * 64 * 2, 2 * 4 + 2 * 6 * 4
    assert row.gbps * row.ms * 1e6 == pytest.approx(q_and_out + keys_and_values + lengths_and_table)


@pytest.mark.slow
def test_graphs_on_a_cpu_are_wrong_usage_and_no_fault_of_the_kernel(measured):
    with pytest.raises(UsageError, match="--graphs needs a GPU"):
        measured("honest", graphs=True)


def test_a_dtype_need_only_suit_the_shapes_that_are_taken():
    shapes, fp8 = SUITES["fa4"].shapes(), "float8_e4m3fn"
    taken = select_changed(shapes, None, apart(["function=fwd and head_dim=128"]), dtype=fp8)
    assert [each.case.dtype for each in taken] == [fp8] * 12
    with pytest.raises(DomainError, match="backward=false"):
        select_changed(shapes, None, [], dtype=fp8)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("bench k.py:f --shape=seqlen=8 --json=k.py", "which this command reads"),
        ("bench k.py:f --shapes=s.toml --json=./s.toml", "which this command reads"),
        ("check k.py:f --json=k.py", "which this command reads"),
        ("gate k.py:f --base-python={} --markdown=k.py", "which this command reads"),
        ("gate k.py:f --base-python={} --markdown=a --junit=a", "named for two outputs"),
        ("replay case.json k.py:f --json=case.json", "which this command reads"),
        ("bench k.py:f --shape=seqlen=8 --dtype=fp16 --dtype=bf16", "takes one name"),
    ],
)
def test_no_input_or_flag_is_silently_overwritten(words, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"k.py": "", "s.toml": "seqlen = 8", "case.json": '{"format": 1, "case": {"op": "attention"}}'}
    for name, text in files.items():
        Path(name).write_text(text)
    with pytest.raises(UsageError, match=cause):
        app(words.format(sys.executable).split(), standalone_mode=False)
    assert {name: Path(name).read_text() for name in files} == files


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_timing_on_a_gpu(measured, graphs, backward):
    [row] = measured("sdpa.flash", [shape(1024, backward=backward)], device="cuda", graphs=graphs).results[0].rows
    assert row.status == "passed" and row.clock == ("CUDA graph" if graphs else "device events"), row
    assert row.memory_bytes >= 1024 * 2 * 64 * 2


@pytest.mark.gpu
def test_work_left_on_another_stream_gets_no_time(measured):
    [row] = measured("leaves_work_on_a_stream", [shape(2048)], device="cuda").results[0].rows
    assert (row.status, row.ms) == ("failed", None)


def test_where_takes_limits_and_labels():
    shapes = SUITES["models"].shapes()
    assert len(select(shapes, None, ["model=LLAMA3-*", "function=fwd,bwd", "seqlen_k<=1024"])) == 3 * 2 * 2
    assert {each.case.op for each in select(shapes, None, ["page_size>0"])} == {"attention_decode"}
    with pytest.raises(UsageError, match="leaves no shape"):
        select(shapes, None, ["head_dim=72"])
    with pytest.raises(DomainError, match="did you mean 'head_dim'"):
        select(shapes, None, ["headdim=64"])


def test_the_interval_holds_the_true_median_as_often_as_it_says():
    random = Random(0)
    intervals = [median_interval([random.expovariate(1) for _ in range(9)]) for _ in range(2000)]
    assert 0.95 <= statistics.mean(low <= 0.6931 <= high for _, low, high in intervals) <= 0.975
    assert median_interval(range(1, 101)) == (50.5, 40, 61)
    assert median_interval([3.0]) == (3.0, 3.0, 3.0)


def test_share_of_peak_is_of_the_nearer_limit():
    assert peak_share("NVIDIA H100 80GB HBM3", "bfloat16", 494.5, 100) == 0.5
    assert peak_share("NVIDIA H100 PCIe", "float16", 1, 1500) == 0.75
    assert peak_share("CPU (x86_64)", "float16", 1, 1) is None


def test_judges_share_a_device_and_a_timer_has_it_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    impatient = threading.Event()
    impatient.set()

    def can_take(name, exclusive):
        try:
            with DeviceLock(name, exclusive, impatient):
                return True
        except Stopped:
            return False

    with DeviceLock("a", False, impatient):
        assert (can_take("a", False), can_take("a", True), can_take("b", True)) == (True, False, True)
    with DeviceLock("a", True, impatient):
        assert not can_take("a", False)
    assert can_take("a", True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["compiles_until_told", "compiles_unseen", "tunes_until_told"])
def test_a_timer_does_not_wait_for_a_compile_and_the_compiler_stands_still(name, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    ticks, settings = tmp_path / "ticks", Settings(op="attention", device="cpu")
    monkeypatch.setenv("TICKS", str(ticks))
    with Worker(Target(f"{CHEATS}:{name}"), settings) as worker, ThreadPoolExecutor() as pool:
        worker.start()
        worker.device_id = "a"
        running = pool.submit(worker.run, shape().case)
        while not ticks.exists():
            time.sleep(0.01)
        with DeviceLock("a", True, worker.stop):
            if name == "tunes_until_told":  # the kernels that it had queued have had time to end
                assert time.time() - ticks.stat().st_mtime > 0.15
            time.sleep(0.3)
            before = ticks.stat().st_size
            time.sleep(0.2)
            assert ticks.stat().st_size == before and not running.done()
        ticks.with_suffix(".done").touch()
        assert running.result().status == "passed"
