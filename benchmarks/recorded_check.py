"""For mutants.py: records the cases that pass in a `difftest check`, and runs them again on a copy of the code.

recorded_check.py record FILE ARGUMENT...   checks, and exits as the check does
recorded_check.py replay FILE               exits with 1 at the first new failure, and prints it last
"""

import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from difftest import cli
from difftest.core.verdict import Verdict
from difftest.engine.search import Search
from difftest.strategies.case import Case
from difftest.worker.client import Worker

Passed = dict[str, Any]
"""A case with its target, its settings, its autotuner configurations, and its lines by relative paths."""


def record(path: Path, arguments: Sequence[str]) -> int:
    count, passed = Search.count, list[Passed]()

    def noting(search: Search, case: Case, verdict: Verdict, history: Sequence[Case]) -> None:
        count(search, case, verdict, history)
        if verdict.status == "passed":
            lines = {os.path.relpath(file): numbers for file, numbers in verdict.lines.items()}
            call = {"target": search.worker.target, "settings": search.settings, "case": dict(case)}
            passed.append(call | {"tuning": verdict.tuning, "lines": lines})

    with patch.object(Search, "count", noting), patch.object(sys, "argv", ["difftest", "check", *arguments]):
        status = cli.exit_status()
    path.write_bytes(pickle.dumps(passed))
    return status


def replay(passed: Sequence[Passed]) -> int:
    """A failure that a known one would explain does not count, since a check would excuse it too."""
    with ExitStack() as stack:
        workers: dict[str, Worker] = {}
        for number, each in enumerate(passed, 1):
            if (name := each["target"].text) not in workers:
                target = replace(each["target"], folder=os.getcwd())
                workers[name] = stack.enter_context(Worker(target, each["settings"]))
                workers[name].start()
            worker, case = workers[name], Case(each["case"])
            verdict = worker.run(case, tuning=each["tuning"])
            for problem in verdict.problems:
                if not any(known.explains(verdict.case or case, problem) for known in worker.known):
                    print(f"case {number}: {problem.kind}: {' '.join(problem.message.split())}")
                    return 1
            print(f"case {number}: {verdict.status}", flush=True)
    return 0


if __name__ == "__main__":
    job, file, *rest = sys.argv[1:]
    sys.exit(record(Path(file), rest) if job == "record" else replay(pickle.loads(Path(file).read_bytes())))
