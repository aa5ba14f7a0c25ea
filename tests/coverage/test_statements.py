"""Which statements count as reached and as missed, given what coverage.py reports."""

import runpy
import sys
import textwrap

import coverage
import pytest

from difftest.core import lines
from difftest.core.coverage import measured
from difftest.core.lines import FileCoverage
from difftest.core.statements import functions
from difftest.project.targets import Target
from difftest.worker.own_code import OwnCode
from difftest.worker.python_lines import PythonLines

SOURCE = '''\
def entered(x):
    """No statement."""
    global unused
    y: int
    total = (  # reached
        x
        + 1
    )
    if x < 0:  # reached
        message = "leads only to an error"
        raise ValueError(message)
    if x > 5:  # pragma: no cover
        total += 1
    elif x > 4:  # reached
        total += 2  # missed
    else:
        total += 3  # reached
    try:
        total += 4  # reached
    except KeyError:
        total += 5  # missed
    except OSError:  # pragma: no cover
        total += 6

    @staticmethod
    def inner():  # reached
        return "never entered"

    for _ in range(x):  # reached
        total += 7  # missed
    return total  # reached


def never_entered():
    return 1
'''


def marked(word):
    return [number for number, line in enumerate(SOURCE.split("\n"), 1) if line.endswith(word)]


@pytest.fixture
def module(tmp_path):
    (path := tmp_path / "kernel.py").write_text(SOURCE)
    return str(path), runpy.run_path(str(path))["entered"]


def traced(file, function):
    tracer = PythonLines(lambda name, _: name == file)
    with tracer.collect():
        function(0)
        textwrap.dedent("not ours")
    seen = tracer.take()
    assert tracer.take() == {}
    return seen


def test_missed_lines_are_those_that_a_passing_case_could_reach(module, tmp_path):
    [(name, own)] = measured(traced(*module), str(tmp_path)).items()
    assert name == "kernel.py"
    assert own.missed == marked("missed")
    assert own.reached == sorted([*marked("reached"), 12])


def test_a_measurement_of_the_users_own_goes_on(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".coveragerc").write_text("[run]\nomit = *\nbranch = true\n")
    theirs, before = coverage.Coverage(data_file=None, config_file=False), sys.gettrace()
    with theirs.collect():
        assert traced(*module)[module[0]] >= {*marked("reached")[1:2]}
        module[1](5)
    assert marked("missed")[0] in theirs.get_data().lines(module[0])
    assert sys.gettrace() is before and not list(tmp_path.glob(".coverage.*")) + list(tmp_path.glob(".coverage"))


COMPILED = """\
import torch

@torch.compile(backend="eager")
def kernel(x):
    x = torch.ones(2) + x
    if x.sum() > 0:
        x = x * 2
        x = x * 3
    print(x)
    x = x + 1
    return x - 4
"""
CAUGHT = """\
def kernel(x):
    def fast(x):
        y = 1 / x
        return y + 1  # missed
    try:
        return fast(x)
    except ZeroDivisionError:
        return 0
"""


@pytest.mark.parametrize("source", [pytest.param(COMPILED, marks=pytest.mark.slow), CAUGHT], ids=["compiled", "caught"])
def test_a_run_that_stops_short_misses_lines_unless_torch_has_rewritten_the_function(source, tmp_path):
    (path := tmp_path / "kernel.py").write_text(source)
    kernel = runpy.run_path(str(path))["kernel"]
    for _ in range(2):
        found = measured(traced(str(path), kernel), str(tmp_path))
        assert [line for own in found.values() for line in own.missed] == [4] * (source == CAUGHT)


@pytest.mark.parametrize("saved", [lambda s: b"\xef\xbb\xbf" + s, lambda s: s.replace(b"\n", b"\r\n")])
def test_files_as_editors_save_them_read_alike(saved):
    seen = {*marked("reached"), 12}
    assert functions(saved(SOURCE.encode()))[0].split(seen) == (seen, set(marked("missed")))


def test_parts_merge_unless_their_files_differ():
    one, two = (
        FileCoverage(reached=[1], missed=[2, 3], digest="a"),
        FileCoverage(reached=[1, 2], missed=[3], digest="a"),
    )
    edited = FileCoverage(reached=[7], missed=[1], digest="b")
    assert lines.merged([{"k": two}, {"k": one}]) == {"k": two}
    assert lines.merged([{"k": two}, {"k": edited}]) == {"k": edited}


def test_only_the_kernels_own_files_count(module):
    own = OwnCode(Target(f"{module[0]}:entered"), module[1])
    assert own.holds(module[0], "kernel")
    others = ("textwrap", "pytest", "torch", "difftest.core.lines")
    assert not any(own.holds(sys.modules[name].__file__, name) for name in others)
    assert OwnCode(Target("pytest:approx"), pytest.approx).holds(sys.modules["_pytest"].__file__, "_pytest")
