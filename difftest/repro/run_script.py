"""Writes a case's stand-alone script, and runs it once to see that it shows the failure."""

import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from os import environ
from pathlib import Path

from ..core import outputs
from ..core.errors import UsageError
from ..core.files import write_or_rescue
from ..worker import reaper
from .script import Writer

_GPU_FAULT = re.compile(r"(CUDA|HIP) error|Triton Error|CUDA_ERROR|(CUDNN|CUBLAS)_STATUS")


def write_and_try(writer: Writer, path: Path) -> str:
    """Returns a sentence for the report."""
    text = writer.text().encode()
    outputs.clear(path, "script")
    outputs.check_free(path)
    written, trouble = write_or_rescue(path, text)
    if written is None:
        raise UsageError(trouble)
    said = trouble.rstrip(".") or f"wrote {path}"
    if not writer.verdict.problems:
        return said
    kind = writer.verdict.problems[0].kind
    limit = writer.settings.timeout + (60 if kind == "hang" else writer.settings.compile_limit)
    status, output = run([writer.target.python or sys.executable, str(written)], limit)
    if status and "Traceback" in output and ", in main\n" not in output:
        return f"{said}; run alone, it cannot load the kernel: {output.strip().splitlines()[-1]}"
    shown = {
        "hang": status is None,
        "exit": "{'out'" not in output,
        "crash": bool(status) and ("Traceback" not in output or bool(_GPU_FAULT.search(output))),
        "mismatch": "AssertionError" in output,
        "input_changed": "AssertionError" in output,
    }.get(kind, bool(status))
    if shown:
        return f"{said}; run alone, it fails too"
    if status and "Traceback" in output:
        return f"{said}; run alone, it fails in another way: {output.strip().splitlines()[-1]}"
    return f"{said}; run alone, it does NOT show this failure, which needs our guards or is intermittent"


def run(command: list[str], limit: float, **environment: str) -> tuple[int | None, str]:
    """The exit status, or None if it ran out of time, and the output. Nothing that it started is left running."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        status = None
        with (
            subprocess.Popen(
                [sys.executable, "-I", reaper.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
                env=environ | environment,
            ) as keeper,
            suppress(subprocess.TimeoutExpired),
        ):
            status = keeper.wait(limit)
        log.seek(0)
        return status, log.read()
