import csv
import io
import json
import os
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace
from typer.testing import CliRunner

from difftest.cli import app
from difftest.core.errors import UsageError
from difftest.core.record import Failure, KnownOutcome, Record, Result, Row
from difftest.core.verdict import Heat
from difftest.operators import OPERATORS, space_of
from difftest.report import features, plots, speed, terminal
from difftest.report.csv_export import sheet, tflops
from difftest.report.junit import junit
from difftest.report.load import load
from difftest.report.markdown import code, escape, markdown, table
from difftest.report.merge import merged, status
from difftest.report.page import page
from difftest.shapes.load import from_file, from_flags
from difftest.shapes.suites import SUITES

H100 = Path(__file__).parents[2] / "reports" / "h100"
MARKUP = '=1+1;=2 <script>document.title="run"</script><img src=x> | *a* _b_ [c](d) `e` ``` \\| &amp; @f #1 \x1b[2J\x00'
FORMS = {
    "terminal": lambda record: "\n".join(terminal.lines(record)),
    "markdown": markdown,
    "html": page,
    "junit": lambda record: junit(record).decode(),
    **{form: lambda record, form=form: sheet(record, form) for form in ("difftest", "aiter", "tritonbench")},
}


def failure(message="out[0] = 1, expected 2 ± 0.1", kind="mismatch", **fields):
    [shape] = from_flags(["seqlen_q=1,seqlen_k=65,fp16"])
    heat = Heat("out", ("query", "head"), (100, 2), [[0.05, 0.5], [0.5, 0.5], [5.0, 500.0]])
    return Failure(kind=kind, tensors=["out"], message=message, case={**shape.case, **fields}, shrunk=True, heat=heat)


def result(backend="mine", **given):
    usual = {"op": "attention", "status": "passed", "cases": 20, "passed": 20, "environment": {"device": "CPU"}}
    return Result(backend=backend, **usual | given)


def row(shape, ms=None, **given):
    timed = ms and {"status": "passed", "ms": ms, "low_ms": 0.99 * ms, "high_ms": 1.02 * ms, "tflops": 2 / ms}
    named = {"suite": shape.suite, "name": shape.name, "labels": dict(shape.labels), "convention": shape.convention}
    return Row(case=dict(shape.case), flops=2e9, **named, **(timed or {"status": "failed"}) | given)


def benchmark(suite="tritonbench", baseline="base", name="mine"):
    """`name` is 1, 2 and 6 times as fast as the baseline, and wrong on a fourth shape."""
    shapes = SUITES[suite].shapes()[-4:]
    base = [row(shape, 6.0, baseline=baseline, speedup=1.0) for shape in shapes]
    mine = [row(shape, 6 / n, baseline=baseline, speedup=n) for shape, n in zip(shapes, (1, 2, 6), strict=False)]
    mine.append(row(shapes[3], failure=failure()))
    return merged([Record(results=[result(baseline, rows=base), result(name, rows=mine)])])


def shard(index, count=3, plan="p", **given):
    return Record(results=[result(seconds=index, **given)], shard=(index, count), plan=plan)


def report(*words):
    return CliRunner().invoke(app, ["report", *map(str, words)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("records", "expected", "gap"),
    [
        ([shard(3), shard(1), shard(2)], 0, None),
        ([shard(1), shard(3)], 3, "shard 2 of 3 is missing"),
        ([shard(2)], 3, "shards 1, 3 of 3 are missing"),
        ([shard(1), shard(2), shard(2), shard(3)], 3, "shard 2 of 3 is given more than once"),
        ([shard(1), shard(2), shard(3, plan="q")], 3, "the shards come from 2 plans"),
        ([shard(1, 2), shard(2, 3)], 3, "shard 2 of 2 is missing"),
        ([shard(1, 2), shard(2, 2, status="skipped")], 3, "mine was skipped in some shards"),
        ([shard(1, 2), shard(2, 2, status="unavailable", environment={})], 3, None),
        ([shard(1, 2), shard(2, 2, status="unverified")], 3, None),
        ([shard(1, failures=[failure()], status="failed")], 1, "missing"),
        ([shard(1, 2), shard(2, 2, status="interrupted")], 130, None),
        ([Record(results=[result()], incomplete=["a worker was lost"])], 3, "a worker was lost"),
        ([Record(results=[result(), result("other", status="skipped")])], 0, None),
        ([Record(results=[result(status="skipped")])], 3, None),
        ([Record(results=[])], 3, None),
    ],
)
def test_only_a_whole_run_that_passed_is_green(records, expected, gap):
    record = merged(records)
    assert status(record) == status(merged([record])) == expected
    assert any(gap in each for each in record.incomplete) if gap else not record.incomplete
    root = ElementTree.fromstring(junit(record))
    assert (root.get("failures") == root.get("errors") == "0") == (expected == 0)
    assert ("## difftest: PASSED" in markdown(record)) == (expected == 0)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_shows_a_missing_shard_and_a_failure_in_place_of_a_time(form):
    written = FORMS[form](merged([replace(benchmark(), shard=(1, 2))]))
    assert "shard 2 of 2 is missing" in written and "FAILED: wrong values in out" in written


def test_parts_add_up_and_fill_each_others_gaps():
    def item(dtype, causal, shares, gaps, counts):
        other = "bfloat16" if dtype == "float16" else "float16"
        return result(
            roundings={dtype: ["partials"] * causal},
            grade="standard" if causal else "strict",
            largest_share=shares,
            classes={"batch": counts},
            not_checked=[*gaps, f"cases outside head_dim<=128; causal={str(causal).lower()}", f"{other}, float32"],
            known_failures=[KnownOutcome(reason="old", where=["batch=9"], cases=2, still_fails=causal or None)],
            notes=["not deterministic: 2 repeated calls differed, within bounds"],
        )

    forward = item("float16", False, {"out": 0.9}, ["gradients"], {"1": 20, "2": 0, "3": 0})
    backward = item("bfloat16", True, {"out": 0.5, "dv": 0.4}, ["the gradient of bias"], {"1": 0, "2": 20, "3": 0})
    [whole] = merged([Record(results=[forward, backward])]).results
    assert (whole.cases, whole.grade, whole.largest_share) == (40, "standard", {"out": 0.9, "dv": 0.4})
    assert whole.not_checked == [
        *("float32", "the gradient of bias", "cases outside head_dim<=128", "no case passed with batch 3")
    ]
    assert whole.classes["causal"] == whole.classes["backward"] == {"false": 20, "true": 20}
    assert [(known.cases, known.still_fails) for known in whole.known_failures] == [(4, True)]
    assert whole.notes == ["not deterministic: 4 repeated calls differed, within bounds"] and forward.cases == 20


def test_runs_under_different_limits_keep_both():
    parts = [result(not_checked=[f"cases outside batch<9; head_dim={dim}"]) for dim in (64, 128)]
    parts.append(result())  # as a benchmark's, which names no limits
    assert merged([Record(results=parts)]).results[0].not_checked == [
        "cases outside batch<9; head_dim=64, or head_dim=128"
    ]


def test_other_hardware_is_kept_apart_and_a_record_given_twice_counts_once():
    here, there = Record(results=[result()]), Record(results=[result(environment={"device": "GPU"})])
    record = merged([here, there, here])
    assert [each.cases for each in record.results] == [20, 20] and b'name="mine (GPU)"' in junit(record)


def test_the_same_failure_is_shown_once_and_others_are_kept():
    same = [failure(causal=True, dtype="bfloat16"), failure(seed=3), failure()]
    others = [failure(seqlen_k=129), failure("A", "exception"), failure("B", "exception")]
    [whole] = merged(Record(results=[result(failures=[each], seed=n)]) for n, each in enumerate(same + others)).results
    assert whole.failures[1:] == others and whole.failures[0].patterns == [
        "also fails with causal true, dtype bfloat16"
    ]


def test_a_pass_never_replaces_a_failed_row_and_a_known_failure_is_no_new_one():
    shape, other = SUITES["prefill"].shapes()[:2]
    first = Record(results=[result(rows=[row(shape, failure=failure()), row(other, 1.0)])])
    [whole] = merged([first, Record(results=[result(rows=[row(shape, 1.0), row(other, 2.0)])])]).results
    assert (whole.status, [each.ms for each in whole.rows]) == ("failed", [None, 2.0])
    known = merged([Record(results=[result(rows=[row(shape, reason="a known failure: old")])])])
    assert status(known) == 0 and b"<failure" not in junit(known) and "FAILED: a known failure" in markdown(known)


def test_a_suite_is_summed_up_over_the_shapes_that_passed():
    lines = [" ".join(line.split()) for line in terminal.row_lines(benchmark().results)]
    assert "mine 3.00 ±2.0% 0.667 2.00 0.00" in lines and "mine FAILED: wrong values in out" in lines
    assert lines[-3] == "backend timed failed mean speed-up median min max"
    assert lines[-1] == "mine 3 of 4 1 3.00× 2.00× 1.00× 6.00×"
    assert "| `mine` | 3 of 4 | 1 | 300% | 200% | 100% | 600% |" in markdown(benchmark("kda", "fla.chunk_fused"))


def race(**times):
    """One run of one shape. The first backend is the baseline."""
    shape, (baseline, base) = SUITES["tritonbench"].shapes()[0], next(iter(times.items()))
    rows = {name: row(shape, ms, baseline=baseline, speedup=base / ms) for name, ms in times.items()}
    return Record(results=[result(name, rows=[each]) for name, each in rows.items()])


def test_each_baseline_has_a_table_of_its_own():
    record = merged([race(math=4.0, flash=2.0), race(good=9.0, flash=3.0)])
    assert merged([record]).results == record.results
    first, second = speed.tables(record.results)
    assert [(line[0], line[3]) for line in first.summary()[1]] == [("math (baseline)", "1.00×"), ("flash", "2.00×")]
    assert [(line[0], line[3]) for line in second.summary()[1]] == [("flash", "3.00×"), ("good (baseline)", "1.00×")]
    for form in ("terminal", "markdown", "html", "junit"):
        written = FORMS[form](record)
        assert "against math" in written and "against good" in written and "in its run" not in written
    lines = csv.DictReader(io.StringIO(sheet(record, "tritonbench")), delimiter=";")
    assert [(line["baseline"], line["flash-speedup"]) for line in lines] == [("math", "2.0"), ("good", "3.0")]


def test_a_failure_stands_against_every_baseline():
    failed = Record(results=[result("flash", rows=[row(SUITES["tritonbench"].shapes()[0], failure=failure())])])
    tables = speed.tables(merged([race(math=4.0, flash=2.0), failed, race(good=9.0, flash=3.0)]).results)
    assert [each.lines[0][each.backends.index("flash")].status for each in tables] == ["failed", "failed"]


def test_a_speed_up_from_another_run_than_the_baselines_time_shows_its_own():
    record = merged([race(base=4.0, old=2.0), race(base=9.0, new=3.0)])
    assert markdown(record).count("in its run") == 1 and "2.00× · baseline 4.00 ms in its run" in markdown(record)
    assert all("in its" in FORMS[form](record) for form in ("terminal", "html", "tritonbench"))
    other = race(base=9.0, new=3.0)
    other.results[0].version = "2"
    text = markdown(merged([race(base=4.0, old=2.0), other]))
    assert text.count("(baseline)") == 2 and "3.00× · baseline 9.00 ms in its run" in text


@pytest.mark.parametrize("name", ["prefill", "mla", "kda", "tritonbench"])
def test_merging_keeps_the_speed_ups_that_were_measured(name):
    runs = load(H100 / f"{name}.jsonl")
    measured = {(each.backend, r.name, r.ms, r.speedup) for run in runs for each in run.results for r in each.rows}
    [suite] = speed.tables(merged(runs).results)
    for line in suite.lines:
        base = line[suite.backends.index(suite.baseline)]
        for backend, own in zip(suite.backends, line, strict=True):
            assert (backend, own.name, own.ms, own.speedup) in measured
            assert not own.ms or own.speedup == pytest.approx((suite.other_run.value(own) or base.ms) / own.ms, 1e-4)


@pytest.mark.parametrize(
    ("form", "held", "others"),
    [
        (
            "aiter",
            ["seqlen=64,kv_heads=2", "seqlen=64,batch=2,function=bwd_varlen", "seqlen=99,function=fwd_kvcache"],
            ["seqlen=30+70+5", "seqlen=2x64", "seqlen=99,page_size=16", "seqlen=9+7,function=fwd_kvcache"],
        ),
        ("tritonbench", ["seqlen_q=8,seqlen_k=64,causal,fp16,backward"], ["seqlen=64,heads=2,kv_heads=1"]),
    ],
)
def test_a_form_holds_just_the_rows_that_read_back_the_same(tmp_path, form, held, others):
    settings = ("scale=0.5", "softcap=30", "sliding_window=8", "return_lse", "logits=peaked")
    others = [*others, *(f"seqlen=64,{each}" for each in settings)]
    shapes = [shape for text in (*held, *others) for shape in from_flags([text])]
    (tmp_path / "a.csv").write_text(text := sheet(Record(results=[result(rows=[row(s, 1.0) for s in shapes])]), form))
    assert [shape.case for shape in from_file(tmp_path / "a.csv")] == [shape.case for shape in shapes[: len(held)]]
    assert f"# {len(others)} rows that this form cannot hold" in text


def test_the_published_share_of_fla_stands_beside_ours_on_an_h100_alone():
    record = benchmark("kda", "fla.chunk_fused", "flashkda")
    assert "published" not in markdown(record)
    for each in record.results:
        each.environment = {"device": "NVIDIA H100 80GB HBM3"}
    line = next(line for line in markdown(record).splitlines() if "ragged_T8192_H64" in line)
    assert line.endswith("200% · published 217% |") and line.count("published") == 1


def test_each_export_counts_flops_in_its_own_way():
    [shape] = from_flags(["seqlen_q=2,seqlen_k=4,causal"])  # 3 + 4 pairs are unmasked
    timed = replace(row(shape, 1.0), flops=7e9)
    rates = [tflops(timed, convention) for convention in ("exact", "flash_attention", "tritonbench")]
    assert rates == pytest.approx([7, 2 * 3, 2 * 4 / 2])
    header, first, *_, last = sheet(benchmark(), "tritonbench").splitlines()
    assert header.startswith("(Batch, Heads, SeqLen, SeqLen_KV, Dhead);base-latency;base-tflops;base-speedup;base-acc")
    assert float(first.split(";")[2]) == pytest.approx(2 / 6 * 2048 / 2049)
    assert last.endswith(";1;FAILED: wrong values in out;;;0;true")
    assert sheet(benchmark("models"), "aiter").splitlines()[:2] == [
        "model,BATCH,HQ,HK,N_CTX_Q,N_CTX_K,D_HEAD,D_HEAD_V,causal,function,dtype,impl,fused,TFLOPS",
        f"deepseek-V3,8,128,128,1024,4096,56,56,False,bwd_varlen,bf16,base,False,{2e9 / 6 / 1e9}",
    ]
    with pytest.raises(UsageError, match="this run has none"):
        sheet(benchmark("kda"), "aiter")


def with_markup():
    """Every text that a user or a kernel can choose is markup."""
    record = benchmark(name=MARKUP)
    mine = record.results[1]
    mine.failures = [replace(failure(MARKUP, "exception"), detail=f"```\n{MARKUP}", replay=MARKUP, patterns=[MARKUP])]
    mine.version, mine.notes, mine.largest_share = MARKUP, [MARKUP], {MARKUP: 0.5}
    mine.known_failures = [KnownOutcome(reason=MARKUP, where=[], link="javascript:alert(1)")]
    mine.rows.append(replace(mine.rows[3], suite=MARKUP, name=MARKUP, labels={"model": MARKUP}))
    return replace(record, command=MARKUP, incomplete=[MARKUP])


def test_users_text_stays_text():
    record, parser = with_markup(), MarkdownIt("commonmark").enable(["table", "strikethrough"])
    assert not any(re.search("[\x00\x1b]", write(record)) for write in FORMS.values())
    tags = set(re.findall(r"<(\w+)", parser.render(markdown(record))))
    assert tags <= {
        *[
            "h2",
            "h3",
            "p",
            "strong",
            "ul",
            "li",
            "table",
            "thead",
            "tbody",
            "tr",
            "th",
            "td",
            "code",
            "pre",
            "details",
            "summary",
        ]
    }
    for text in (MARKUP[:-6], "- a", "1. b", "__c__ d_e ~~f~~", "`", "https://g.example"):
        cells = parser.parse(table(["a", "b"], [[escape(text), code(text)]]) + f"\n\n{escape(text)}")
        shown = ["".join(part.content for part in cell.children) for cell in cells if cell.children][2:]
        assert [each.replace("\u200b", "") for each in shown] == [text] * 3
    assert ElementTree.fromstring(junit(record))[1].get("name").startswith(MARKUP[:-6])
    for form in ("difftest", "aiter", "tritonbench"):
        for delimiter in ",;":
            cells = [
                cell for line in csv.reader(io.StringIO(sheet(record, form)), delimiter=delimiter) for cell in line
            ]
            assert not [cell for cell in cells if cell.startswith(("=", "+", "@"))]


def test_features_count_passes_and_mark_what_the_smallest_failure_has():
    classes = {"heads": {"one head": 9, "one group": 4, "other groups": 2}, "lengths": {"q < k": 3}}
    [matrix] = features.matrices(["mine"], [result(classes=classes, failures=[failure(softcap=30.0)])])
    cells = dict(zip(matrix.titles, matrix.lines[0][2], strict=True))
    assert [cells[title] for title in ("grouped heads", "Sq ≠ Sk", "softcap", "sinks")] == [
        *((6, False), (3, True), (0, True), (0, False))
    ]
    shown = {feature for space in map(space_of, OPERATORS) for feature, _ in features.features_of(space)}
    assert shown >= set(features.FEATURES)  # none has lost its classes to a renaming


def test_plots_place_times_failures_and_errors():
    [suite] = plots.speed.tables(benchmark().results)
    [plot] = plots.curves(suite)
    base, mine = plot.series
    assert [mark.x for mark in base.marks] == [mark.x for mark in (*mine.marks, *mine.failures)]
    assert (mine.marks[2].y, "2") in plot.y.ticks and (mine.failures[0].x, "16k") in plot.x.ticks
    heat = plots.heat_map(failure().heat)
    assert heat.paths[1] == "M1 0h1v1h-1zM0 1h2v1h-2z" and heat.paths[4] == "M1 2h1v1h-1z"
    assert heat.caption.endswith("Worst: 500, at query 68 to 99, head 1.")


def changed(**changes):
    return json.dumps({"format": 1, "results": [msgspec.to_builtins(result()) | changes]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("batch,seqlen", "not the record of a run"),
        (changed()[:-9], "damaged record: Input data was truncated"),
        ('{"format": 2, "results": []}', "format 2.*upgrade"),
        ('{"format": 1, "case": {"op": "attention"}}', "is a case file"),
        ('{"format": 1, "kernels": []}', "record of an audit"),
        ('{"format": 1, "results": [], "shard": [3, 2]}', "`shard` must be"),
        (changed(cases="many"), r"results\[0\].cases"),
        (changed(failures=[msgspec.to_builtins(failure(kind="odd"))]), "unknown kind of failure"),
        (changed(failures=[msgspec.to_builtins(failure(op=7))]), "unknown operator"),
        (changed(rows=[{"suite": "s", "name": "n", "case": {}, "status": "failed", "ms": 1}]), "cannot have a time"),
    ],
    ids=range(11),
)
def test_what_is_not_a_sound_record_is_refused(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        load(tmp_path / "run.json")


def test_the_command_writes_every_form_of_real_records(tmp_path):
    paths = {name: tmp_path / "out" / name for name in ("markdown", "html", "csv", "junit", "json")}
    runs = [H100 / "fla.chunk-tuned.json", H100 / "fla.chunk-untuned.json"]
    run = report(*runs, *(word for name, path in paths.items() for word in (f"--{name}", path)))
    [whole] = load(paths["json"])[0].results
    assert run.exit_code == 0 and whole.cases == sum(load(path)[0].results[0].cases for path in runs)
    assert all("fla.chunk" in text for text in (run.stdout, *(path.read_text() for path in paths.values())))
    assert len(load(H100 / "long-runs.jsonl")) > 1


def test_the_command_exits_with_the_verdict_and_never_overwrites_a_record(tmp_path):
    path = tmp_path / "run.json"
    path.write_text(msgspec.json.encode(shard(1)).decode(), encoding="utf-16")
    run = report(path, "--markdown", "-")
    assert run.exit_code == 3 and run.stdout.startswith("## difftest: INCOMPLETE")
    with pytest.raises(UsageError, match="which this command reads"):
        report(path, "--html", path)


@pytest.fixture
def browser():
    webdriver = pytest.importorskip("selenium.webdriver", reason="needs selenium")
    program, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    quiet = [
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
        "disable-quic",
        "no-first-run",
    ]
    for flag in ["headless", "disable-gpu", "disable-dev-shm-usage", *quiet, *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_the_page_in_a_browser(browser, tmp_path):
    absent = Record(results=[result("absent", status="skipped", reason="no GPU")])
    record = merged([with_markup(), benchmark("kda", "fla.chunk_fused", "theirs"), absent])
    (tmp_path / "page.html").write_text(page(record), encoding="utf-8")
    browser.get((tmp_path / "page.html").as_uri())

    def find(selector):
        return browser.find_elements("css selector", selector)

    def style(selector, name):
        return find(selector)[0].value_of_css_property(name)

    assert browser.title == "difftest: FAILED, INCOMPLETE" and not find("script, img, [src], a:not([href^='#'])")
    assert find("#backends tbody th")[1].text.startswith(MARKUP[:-6]) and "not run" in find("#backends")[0].text
    assert all(find(link.get_dom_attribute("href")) for link in find("nav a"))
    assert all(find(drawn)[0].size["width"] > 0 for drawn in (".curve", ".plot .cross", ".bars rect", ".heat .h4"))
    failed = find("#speed .shapes .bad")[0]
    assert not failed.is_displayed()
    find("#speed summary")[0].click()
    assert failed.text == "FAILED: wrong values in out"
    backgrounds = set()
    for scheme, width in (("light", 1280), ("dark", 360)):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        backgrounds.add(style("body", "background-color"))
    assert len(backgrounds) == 2 and not browser.get_log("browser")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_the_times_of_a_kernel_with_its_own_options_are_shown(cli):
    done = cli("report", H100 / "fla.chunk-gate.json")
    assert done.returncode == 0 and "TFLOPS" in done.stdout, done.stderr
