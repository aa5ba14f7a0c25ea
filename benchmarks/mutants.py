"""Puts one-line mutants of Triton kernels to `difftest check` and to a test command, side by side.

    python benchmarks/mutants.py examples flash_attention.py --json mutants.jsonl \\
        --check "examples/flash_attention.py:flash_attention --op attention"
    python benchmarks/mutants.py ~/flash-linear-attention 'fla/ops/kda/*.py' --count 60 --jobs 4 --json kda.jsonl \\
        --check "fla.chunk fla.chunk_fused" --tests "python -m pytest -x tests/ops/test_kda.py"

The check runs once, on the unchanged files. Each mutant then gets those of its passing cases that reached the mutated
statement, with the same autotuner configurations. A mutant that does not compile is replaced by the next.

ROOT is never changed. Each command runs in a copy of it, which is first on PYTHONPATH; or, if ROOT is a package, in the
folder that holds the copy. All share Triton's cache. Run it again to go on after an interruption, or to add mutants.
"""

import argparse
import json
import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mutations import Mutant, drawn
from recorded_check import Passed

from difftest.core.lines import digest
from difftest.core.statements import functions

Row = dict[str, Any]

_COPIED_BYTES = 2**20
"""Larger files, such as compiled extensions, are linked."""
_LEFT_OUT = shutil.ignore_patterns(".*", "__pycache__")
_RECORDED_CHECK = sys.executable, "-P", str(Path(__file__).with_name("recorded_check.py"))
_NO_COMPILE = re.compile("CompilationError|error encountered during parsing")
_ENDINGS = {0: "survived", 1: "caught", None: "timed out"}


class Trials:
    def __init__(self, root: Path, sources: Mapping[str, str], check: list[str], tests: str, timeout: float) -> None:
        self.root, self.sources, self.check, self.tests, self.timeout = root, sources, check, tests, timeout
        self.tests_survivors_only = False
        self.stop = threading.Event()
        self._package = root.name if (root / "__init__.py").exists() else ""
        self.passed: list[Passed] = []

    def prepare(self) -> None:
        """Both must pass on the unchanged files, which fills the cache, and must fail if those cannot be imported."""
        for texts, is_sound in ((dict.fromkeys(self.sources, "raise ImportError"), False), (self.sources, True)):
            for name, run in (("difftest", self._check), ("the tests", self._test))[: 2 if self.tests else 1]:
                with self._copy(texts) as folder:
                    if (run(folder) == 0) != is_sound:
                        why = "did not pass on the unchanged files" if is_sound else "did not use the copy of ROOT"
                        sys.exit(f"{_log(folder)[-3000:]}\n{name} {why}.")

    def row(self, mutant: Mutant) -> Row:
        text, row, cases = mutant.applied(self.sources[mutant.file]), asdict(mutant), self.reaching(mutant)
        with self._copy({mutant.file: text}) as folder:
            started = time.monotonic()
            (folder / "cases").write_bytes(pickle.dumps(cases))
            status = self._run([*_RECORDED_CHECK, "replay", str(folder / "cases")], folder)
            said = _log(folder).strip().rpartition("\n")[2]
            row["cases"], row["said"] = len(cases), said[:300]
            row["difftest"] = (
                _ENDINGS.get(status, "unverified") if said.startswith("case ") or not status else "unverified"
            )
            row["difftest_seconds"] = round(time.monotonic() - started, 1)
            row["compiles"], is_caught = not _NO_COMPILE.search(said), row["difftest"] == "caught"
            if self.tests and row["compiles"] and not (self.tests_survivors_only and is_caught):
                started = time.monotonic()
                row["tests"] = _ENDINGS.get(self._test(folder), "caught")  # a crash is a failure too
                row["tests_seconds"] = round(time.monotonic() - started, 1)
        return row

    def reaching(self, mutant: Mutant) -> list[Passed]:
        statements = (
            each for function in functions(self.sources[mutant.file].encode()) for each in function.statements
        )
        lines = {line for each in statements if mutant.line in each.lines for line in each.lines}
        file = os.path.join(self._package, mutant.file)
        return [each for each in self.passed if not lines.isdisjoint(each["lines"].get(file, ()))]

    @contextmanager
    def _copy(self, texts: Mapping[str, str]) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="mutant-") as scratch:
            copy = Path(scratch, "work", self._package)
            shutil.copytree(
                self.root, copy, ignore=_LEFT_OUT, copy_function=_copy_or_link, ignore_dangling_symlinks=True
            )
            for name, text in texts.items():
                (copy / name).unlink()
                (copy / name).write_text(text, encoding="utf-8")
            yield Path(scratch)

    def _check(self, folder: Path) -> int | None:
        path = folder / "cases"
        status = self._run([*_RECORDED_CHECK, "record", str(path), *self.check, "--out", str(folder / "out")], folder)
        self.passed = pickle.loads(path.read_bytes()) if status == 0 else []
        return status

    def _test(self, folder: Path) -> int | None:
        return self._run(["sh", "-c", self.tests], folder)

    def _run(self, command: list[str], folder: Path) -> int | None:
        """Its exit status, or None if it ran out of time."""
        path = os.pathsep.join(filter(None, [str(folder / "work"), os.environ.get("PYTHONPATH")]))
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                command,
                cwd=folder / "work",
                env=os.environ | {"PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + self.timeout
        try:
            while process.poll() is None and time.monotonic() < deadline:
                if self.stop.wait(0.1):
                    raise InterruptedError
            return process.poll()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _copy_or_link(source: str, copy: str) -> object:
    return shutil.copy(source, copy) if os.path.getsize(source) <= _COPIED_BYTES else os.symlink(source, copy)


def _log(folder: Path) -> str:
    return (folder / "log").read_text(errors="replace")


def run(trials: Trials, order: Sequence[Mutant], count: int, jobs: int, journal: Path) -> list[Row]:
    """The rows of the first `count` mutants that compile, and of those before them that do not."""
    setting = digest(repr((sorted(trials.sources.items()), trials.check, trials.tests)).encode())
    done = {_mutant_of(row): row for row in _journal(journal) if row["setting"] == setting}
    is_prepared = False
    while True:
        wanted = [each for each in order if each not in done or done[each]["compiles"]][:count]
        if not (left := [each for each in wanted if each not in done]):
            return [done[each] for each in order[: order.index(wanted[-1]) + 1]] if wanted else []
        if not is_prepared:
            trials.prepare()
            is_prepared = True
        with ThreadPoolExecutor(jobs) as pool, journal.open("a", encoding="utf-8") as file:
            try:
                for future in as_completed([pool.submit(trials.row, each) for each in left]):
                    row = done[_mutant_of(future.result())] = future.result() | {"setting": setting}
                    print(f"\n{json.dumps(row)}", end="", file=file, flush=True)
                    print(_line(row), flush=True)
            except BaseException:
                trials.stop.set()
                pool.shutdown(cancel_futures=True)
                raise


def _journal(path: Path) -> Iterator[Row]:
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else ():
        with suppress(ValueError):  # a line that was cut short
            yield json.loads(line)


def _mutant_of(row: Row) -> Mutant:
    return Mutant(row["file"], row["line"], row["kind"], row["before"], row["after"])


def _line(row: Row) -> str:
    if not row["compiles"]:
        return f"{row['file']}:{row['line']} {row['kind']}: does not compile"
    unreached = "" if row["cases"] else " (the line was never reached)"
    tests = f"; tests: {row['tests']}" if "tests" in row else ""
    return f"{row['file']}:{row['line']} {row['kind']}: difftest: {row['difftest']}{unreached}{tests}"


def summary(rows: Sequence[Row]) -> Iterator[str]:
    valid = [row for row in rows if row["compiles"]]
    survivors = [row for row in valid if row["difftest"] != "caught"]
    yield f"{len(valid)} mutants compiled, and {len(rows) - len(valid)} did not"
    yield f"difftest caught {len(valid) - len(survivors)}"
    if tested := [row for row in valid if "tests" in row]:
        caught = [row for row in tested if row["tests"] != "survived"]
        missed = sum(row in survivors for row in caught)
        yield f"the tests caught {len(caught)} of {len(tested)}, of which difftest missed {missed}"
    for row in survivors:
        yield from ("", _line(row), f"  - {row['before'].strip()}", f"  + {row['after'].strip()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, metavar="ROOT", help="a repository or a package")
    parser.add_argument("files", nargs="+", metavar="FILE", help="the files to mutate, from ROOT; patterns are allowed")
    parser.add_argument("--check", required=True, help="the arguments of `difftest check`")
    parser.add_argument("--tests", default="", help="a shell command that fails if it finds a bug")
    parser.add_argument("--survivors-only", action="store_true", help="give the tests only what difftest missed")
    parser.add_argument("--json", type=Path, required=True, help="a line is added here for each mutant")
    parser.add_argument("--functions", default="", help="a regular expression for the functions to mutate")
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument(
        "--seed", type=int, default=0, help="draws the mutants, and is difftest's unless --check has one"
    )
    parser.add_argument("--jobs", type=int, default=1, help="mutants at once")
    parser.add_argument("--timeout", type=float, default=900, help="seconds, for each command")
    parser.add_argument("--list", action="store_true", help="only show the mutants")
    given = parser.parse_args()
    root = given.root.resolve()
    paths = {pattern: sorted(root.glob(pattern)) for pattern in given.files}
    if unmatched := [pattern for pattern, found in paths.items() if not found]:
        parser.error(f"{root} has no {unmatched[0]}")
    sources = {str(path.relative_to(root)): path.read_text("utf-8-sig") for found in paths.values() for path in found}
    if not (order := drawn(sources, given.seed, given.functions)):
        parser.error("those files have no such @jit function")
    if given.list:
        for each in order[: given.count]:
            print(f"{each.file}:{each.line} {each.kind}\n  - {each.before.strip()}\n  + {each.after.strip()}")
        return
    check = ["--seed", str(given.seed), "--fail-fast", "--shrink-budget", "0", *shlex.split(given.check)]
    trials = Trials(root, sources, check, given.tests, given.timeout)
    trials.tests_survivors_only = given.survivors_only
    print("", *summary(run(trials, order, given.count, given.jobs, given.json)), sep="\n")


if __name__ == "__main__":
    main()
