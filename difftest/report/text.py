"""Results as plain lines, for the terminal and for pytest."""

import os
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from ..core.errors import CONTROL, printable
from ..core.record import Failure, KnownOutcome, Result
from ..core.verdict import KINDS
from ..operators import space_in
from ..strategies.domain import complete
from ..strategies.space import spell
from ..strategies.varied import Vary, varied_in
from . import coverage, pairs, reach

_WIDTH = 120
_GAP_LINES = 2
_VARIES = "not deterministic"
_SHOWN_TIMINGS = 6
_ENDINGS = ("passed", "failed", "known", "declined", "unchecked", "unverified")


def lines(result: Result, verbose: bool = True) -> list[str]:
    """Control characters in a kernel's name or message are shown, not obeyed."""
    return [printable(line) for block in _blocks(result, verbose) for line in block.split("\n")]


def summary(results: Sequence[Result], verbose: bool = False) -> Iterator[str]:
    """A few lines for each of these merged results, under pytest's own verdicts."""
    for result in results:
        verdict = f"{result.backend}: {result.passed:,} of {counted(result.cases, 'case')} passed{_determinism(result)}"
        yield from map(printable, "\n".join([verdict, *_remarks(result, verbose)]).split("\n"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def known_text(known: KnownOutcome) -> str:
    fixed = "; its saved case NO LONGER FAILS" if known.still_fails is False else ""
    return f"{known.reason} ({counted(known.cases + known.avoided, 'case')} here{fixed}) {known.link}".strip()


def shell_line(words: Sequence[str]) -> str:
    """A command to paste. A word with control characters, or with bytes that are not UTF-8, is quoted as `$'...'`."""

    def spelled(word: str) -> str:
        return "".join(chr(n) if 32 <= n < 127 and n not in b"'\\" else f"\\x{n:02x}" for n in os.fsencode(word))

    return " ".join(f"$'{spelled(word)}'" if CONTROL.search(word) else shlex.quote(word) for word in words)


def describe(values: dict[str, object], vary: Vary | None = None) -> str:
    """It shows each of the kernel's own options, unless `vary` says that its value is the plainest."""
    space = varied_in(space_in(values), values, vary)
    shown = (f"{name} {spell(values[name])}" for name in space.options if name not in (vary or {}))
    return ", ".join([space.describe(complete(space, values), {"alignment"}), *shown])


def failure_lines(result: Result, failure: Failure) -> Iterator[str]:
    tensors = f" in {', '.join(f'`{name}`' for name in failure.tensors)}" if failure.kind == "mismatch" else ""
    yield f"FAILED {result.backend} · {result.op} · {KINDS[failure.kind]}{tensors}"
    if len(failure.before) == 1:
        yield _row("call before", describe(failure.before[0], result.vary))
    yield _row("smallest case" if failure.shrunk else "case", describe(failure.case, result.vary))
    yield _row("worst element" if " ± " in failure.message else "what happened", failure.message)
    if failure.detail:
        yield _rows("trace", failure.detail.splitlines()[:12])
    if failure.patterns:
        yield _rows("pattern", failure.patterns)
    if failure.kind == "exception":
        flag = failure.leave_out or "a --where constraint"
        yield _row("not supported?", f"leave such cases out with {flag} or raise NotImplementedError")
    if failure.replay:
        yield _row("replay", failure.replay, wrap=False)


def _blocks(result: Result, verbose: bool) -> Iterator[str]:
    for failure in result.failures:
        yield from failure_lines(result, failure)
        yield ""
    word = "CHECKED" if result.status == "failed" else result.status.upper()
    if result.status in ("skipped", "unavailable"):
        yield f"{word} {result.backend} · {result.reason}"
        return
    cases = counted(result.cases, "case")
    if result.status != "passed" or result.passed < result.cases:
        counts = {name: getattr(result, name) for name in _ENDINGS}
        cases += ": " + ", ".join(f"{count:,} {name}" for name, count in counts.items() if count or name == "passed")
    run = f" · {result.seconds:.0f} s · seed {result.seed}" if result.seconds else ""
    yield f"{word} {result.backend} · {result.op} · {cases}{run}{_determinism(result)}"
    if result.reason:
        yield _row("because", result.reason)
    yield from _remarks(result, verbose)
    if result.timings:
        rows = [f"{t.ms:9.4f} ms {t.tflops:8.3g} TFLOPS  {_brief(t.case)}" for t in result.timings[:_SHOWN_TIMINGS]]
        if more := len(result.timings) - len(rows):
            rows.append(f"and {more} more, in --json")
        yield _rows("timed", rows)


def _remarks(result: Result, verbose: bool) -> Iterator[str]:
    """What a verdict must be read with."""
    if verbose and not result.failures:
        yield from _margins(result)
    if result.coverage and not result.failures:
        yield _coverage_row(result.coverage, verbose)
    if result.configurations and not result.failures:
        yield _row("autotuner", reach.configurations_line(result))
    excusing = [each for each in result.known_failures if each.cases or each.avoided]
    if excusing and not verbose:
        yield _known_row(excusing, result.known)
    for known in result.known_failures:
        if verbose or known.still_fails is False:
            yield _row("known failure", known_text(known))
    reasons = [(count, *reason.partition(": ")[::2]) for reason, count in Counter(result.reasons).most_common()]
    gaps = [] if result.failures else list(result.not_checked)
    if not verbose and result.status == "passed":
        gaps += [f"{counted(count, status + ' case')} ({why})" for count, status, why in reasons]
    elif result.cases > 1:
        yield from (
            _row(status, f"{counted(count, 'case')}: {why}") for count, status, why in reasons[: None if verbose else 5]
        )
    if gaps:
        yield _rows("not checked", gaps) if verbose else _gaps_row(gaps, result)
    if notes := [note for note in result.notes if verbose or not note.startswith(_VARIES)]:
        yield _rows("note", notes)


def _determinism(result: Result) -> str:
    return f" · {_VARIES}" if any(note.startswith(_VARIES) for note in result.notes) else ""


def _margins(result: Result) -> Iterator[str]:
    if result.largest_share:
        roundings = sorted({name for names in result.roundings.values() for name in names})
        yield _row("precision", f"{result.grade}" + (f"; it needs {', '.join(roundings)}" if roundings else ""))
        ratios = ", ".join(f"{name} {ratio:.2f}" for name, ratio in result.largest_share.items())
        yield _row("accuracy", f"error / tolerance at most {ratios}")
    if result.pairs[1]:
        reached, possible = result.pairs
        yield _row("covered", f"{reached:,} of {possible:,} pairs of classes, over {', '.join(result.classes)}")


def _coverage_row(files: coverage.Coverage, verbose: bool) -> str:
    headline = coverage.headline(files)
    if verbose:
        missed = [f"missed {each}" for each in coverage.misses(files)]
        return _rows("kernel lines", [f"{headline}; {coverage.CAVEAT}", *missed])
    start, missed = _row("kernel lines", headline), coverage.misses(files, short=True)
    if not missed:
        return start
    return f"{start}; " + textwrap.shorten(
        f"missed {'; '.join(missed)}", _WIDTH - len(start) - 2, placeholder=" ... -v"
    )


def _known_row(entries: Sequence[KnownOutcome], cases: int) -> str:
    avoided = sum(each.avoided for each in entries)
    counts = f"{counted(cases, 'case')} excused" + (f", {avoided:,} not run" if avoided else "")
    start = _row("known failure", f"{counts}: ", wrap=False)
    end = f"; {len(entries) - 1} more with -v" if entries[1:] else ""
    commonest = max(entries, key=lambda each: each.cases + each.avoided)
    return start + textwrap.shorten(commonest.reason, _WIDTH - len(start + end), placeholder=" ...") + end


def _gaps_row(gaps: Sequence[str], result: Result) -> str:
    """Fits the gaps in two lines: it abridges the longest first, and only then counts the last ones."""
    shown = [gap.replace("; ", ", ") for gap in gaps]
    end: list[str] = []
    longest_last = sorted(range(len(gaps)), key=lambda index: len(gaps[index]))
    while (row := _row("not checked", "; ".join(shown + end))).count("\n") >= _GAP_LINES:
        if longest_last:
            index = longest_last.pop()
            shown[index], end = pairs.abridged(gaps[index], result), ["details with -v"]
        else:
            shown.pop()
            end = [f"{len(gaps) - len(shown)} more with -v"]
    return row


def _brief(values: dict[str, object]) -> str:
    space = varied_in(space_in(values), values)
    shown = {
        *space.headline,
        "op",
        "backward",
        "causal",
        "varlen",
        "head_dim_v",
        "window",
        "window_left",
        "window_right",
    }
    return space.describe(complete(space, values), {*space.fields} - shown)


def _row(label: str, text: str, wrap: bool = True) -> str:
    start = f"  {label:<16}"
    if not wrap:
        return start + text
    return textwrap.fill(
        text, _WIDTH, initial_indent=start, subsequent_indent=" " * 20, break_long_words=False, break_on_hyphens=False
    )


def _rows(label: str, texts: Sequence[str]) -> str:
    return "\n".join(_row("" if index else label, text) for index, text in enumerate(texts) if text.strip())
