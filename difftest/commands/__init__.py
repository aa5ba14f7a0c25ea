"""What the commands share. Each module here is one: a function of the module's name, and perhaps an `EPILOG`.

All are imported for `--help`, so a command imports torch and Hypothesis inside its function.
"""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from .. import files
from ..record import Record, Result, exit_status
from ..terminal import Terminal

Device = Annotated[str | None, Option(metavar="cpu|cuda|cuda:N", help="Default: a GPU if there is one.")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", help="For one pass of the kernel. Default: 20.")]
CompileTimeout = Annotated[float | None, Option(metavar="SECONDS", help="For a variant's first call. Default: 600.")]
Precision = Annotated[str | None, Option(metavar="standard|strict", help="Strict allows no narrow intermediate.")]
Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the run's record here.")]
Seed = Annotated[int | None, Option(metavar="N", help="Fixes the plan. Default: a new one, printed.")]
Jobs = Annotated[int | None, Option(metavar="N", help="Worker processes. Default: what cores and memory allow.")]
Oracle = Annotated[str | None, Option(metavar="plain|fused", help="Which reference judges on a GPU. Default: fused.")]
Python = Annotated[
    list[str] | None, Option(metavar="[TARGET=]PATH", help="Run kernels with this interpreter; repeat it to compare.")
]


def check_outputs(*paths: Path | None) -> None:
    for path in filter(None, paths):
        files.check_writable(path)


def finish(results: list[Result], terminal: Terminal, json: Path | None, **about: Any) -> None:
    try:
        if json:
            Record(command=command_line(), results=results, **about).write(json)
    finally:
        terminal.show(*results)
    raise typer.Exit(exit_status(results))


def command_line() -> str:
    return shlex.join(["difftest", *sys.argv[1:]])
