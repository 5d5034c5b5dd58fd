"""`cached_map` gives what the function would give today, and computes no more than it must."""

import argparse
import dataclasses
import functools
import importlib
import os
import sqlite3
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from support.commands import run, script, small_disk_or_skip
from thinwire import UsageError, cached_map
from thinwire.data.cache import fingerprints, libraries

pytestmark = pytest.mark.usefixtures("workdir")

ITEMS = ["a", "b"]


def write(name, text):
    """With the size and the time that it had, where the text is as long."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (1, 1))


def save(name, value):
    Path(name).parent.mkdir(exist_ok=True)
    safetensors.torch.save_file({"x": torch.tensor(value)}, name)


def query(statement):
    with (connection := sqlite3.connect("words.db")):
        rows = connection.execute(statement).fetchall()
    connection.close()
    return rows


def stored():
    return len(list(Path("cache").rglob("*.safetensors")))


def mapped(function, items=ITEMS, workers=0, **options):
    """The results, and how many were computed."""
    before = stored()
    results = list(cached_map(function, items, "cache", workers=workers, **options))
    return results, stored() - before


@pytest.fixture
def own_modules(workdir, monkeypatch):
    monkeypatch.syspath_prepend(workdir)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("CASE", "lower")
    yield
    for name in ("helper", "shout"):
        sys.modules.pop(name, None)


def forget(module):
    sys.modules.pop(module, None)
    importlib.invalidate_caches()


def program(source):
    """Its globals, as if it had just been started."""
    tools = (argparse, dataclasses, functools, importlib, os, np, subprocess, torch, threading)
    names = {each.__name__: each for each in tools} | {
        "np": np,
        "Path": Path,
        "__name__": "prepare",
    }
    exec(textwrap.dedent(source), names)
    return names


# Each is a program with a function `f`. Its results change when 1 takes the place of 0.
VALUES = {
    "flag": "args = argparse.Namespace(n={}); f = lambda x: args.n",
    "key": "config = dict(n={}); f = lambda x: config['n']",
    "whole object": "args = argparse.Namespace(n={}); f = lambda x: str(args)",
    "flags that cannot be pickled": """
        class Flags: __getattr__ = lambda self, name: next(self.__dict__["make"]())
        flags = Flags(); flags.make, flags.unused = lambda: iter([{}]), (x for x in "")
        f = lambda x: flags.n""",
    "closure": "f = (lambda table: lambda x: table.n)(argparse.Namespace(n={}))",
    "order of keys": "table = dict.fromkeys('ab' if {} else 'ba'); f = lambda x: list(table)",
    "type": "kind = [str, Path][{}]('a'); f = lambda x: isinstance(kind, str)",
    "large table": "table = dict.fromkeys(range(500), {}); f = lambda x: table[len(x)]",
    "class attribute": "class C: n = {}\nf = lambda x: C.n",
    "property": "class C: n = property(lambda _: N)\nN = {}; c = C(); f = lambda x: c.n",
    "special method": "class C: __len__ = lambda _: {}\nc = C(); f = lambda x: len(c)",
    "base class": "class B: g = lambda *_: {}\nclass C(B): pass\nf = C().g",
    "dataclass": "@dataclasses.dataclass\nclass C: n: int = {}\nf = lambda x: C().n",
    "nested": "n = {}\ndef f(x): return [(lambda: n)() for _ in x]",
    "by name": "n = {}; f = lambda x: globals()['n']",
    "memoized": "n = {}; g = functools.cache(lambda: n); f = lambda x: g()",
    "decorated": "n = {}; f = torch.no_grad()(lambda x: n)",
    "weights": """
        model = torch.nn.Linear(1, 1, bias=False); torch.nn.init.constant_(model.weight, {})
        f = lambda x: model(torch.ones(1)).item()""",
    "masked": "a = np.ma.array([1, 2], mask=[0, {}]); f = lambda x: int(a.sum())",
    "beside a lock": """
        lock, n = threading.Lock(), {}
        def f(x):
            with lock: return n""",
}


@pytest.mark.parametrize("source", VALUES.values(), ids=VALUES)
def test_any_value_in_reach_counts(source):
    old, same, new = (program(source.format(n))["f"] for n in (0, 0, 1))
    assert mapped(old) == ([old(x) for x in ITEMS], 2)
    assert mapped(same)[1] == 0
    assert mapped(new)[0] == [new(x) for x in ITEMS] != [old(x) for x in ITEMS]


LAZY = """
    table = {}
    def f(x):
        if not table: table['n'] = Path('in' + '.txt'.lower()).read_text()
        return table['n']"""
HELPER = "def f(x):\n import helper\n return helper.g()"

# Each is a program, and a way to put a number outside it.
OUTSIDE = {
    "literal": ("f = lambda x: Path('in.txt').read_text()", lambda n: write("in.txt", f"{n}")),
    "from the item": (
        "f = lambda x: Path(x + '.txt').read_text()",
        lambda n: [write(f"{x}.txt", f"{n}") for x in ITEMS],
    ),
    "loaded once": (LAZY, lambda n: write("in.txt", f"{n}")),
    "memoized early": (
        "g = functools.cache(lambda: Path('IN.TXT'.lower()).read_text()); g(); f = lambda x: g()",
        lambda n: write("in.txt", f"{n}"),
    ),
    "absent": ("f = lambda x: os.path.exists('in.txt')", lambda n: n and write("in.txt", "")),
    "size": ("f = lambda x: Path('IN'.lower()).stat().st_size", lambda n: write("in", "x" * n)),
    "listing": ("f = lambda x: len(list(Path('d').rglob('*')))", lambda n: write(f"d/e/{n}", "")),
    "variable": ("f = lambda x: os.getenv('CASE')", lambda n: os.environ.update(CASE=f"{n}")),
    "all variables": (
        "f = lambda x: os.environ.copy()['CASE']",
        lambda n: os.environ.update(CASE=f"{n}"),
    ),
    "variable in compiled code": (
        """
        g = torch.compile(lambda t: t + len(os.environ['CASE']), backend='eager', fullgraph=True)
        f = lambda x: g(torch.ones(1)).item()""",
        lambda n: os.environ.update(CASE="x" * n),
    ),
    "imported inside": (HELPER, lambda n: write("helper.py", f"N = {n}\ng = lambda: N")),
    "read on import": (
        HELPER,
        lambda n: (write("helper.py", "N = open('n').read()\ng = lambda: N"), write("n", f"{n}")),
    ),
    "imported by name": (
        "import helper as _; f = lambda x: importlib.import_module('HELPER'.lower()).N",
        lambda n: write("helper.py", f"N = {n}"),
    ),
    "compiled reader": (
        "from safetensors.torch import load_file\nf = lambda x: int(load_file(f'd/{x}.st')['x'])",
        lambda n: [save(f"d/{x}.st", n) for x in ITEMS],
    ),
    "another program": (
        "f = lambda x: subprocess.check_output(['cat', 'IN'.lower()], text=True)",
        lambda n: write("in", f"{n}"),
    ),
    "database": (
        "from test_cache_freshness import query; f = lambda x: query('pragma user_version')[0][0]",
        lambda n: query(f"pragma user_version = {n}"),
    ),
    "memory map": (
        "m = np.memmap('in', mode='r')[1:]; f = lambda x: int(m[0])",
        lambda n: write("in", f"x{n}"),
    ),
}


@pytest.mark.usefixtures("own_modules")
@pytest.mark.parametrize(("source", "put"), OUTSIDE.values(), ids=OUTSIDE)
def test_whatever_it_reads_counts(source, put):
    def started():
        forget("helper")
        return program(source.replace("test_cache_freshness", __name__))["f"]

    put(0)
    old = mapped(started())[0]
    assert mapped(started()) == (old, 0)
    put(1)
    assert mapped(started())[0] == [started()(x) for x in ITEMS] != old


@pytest.mark.parametrize("workers", [0, 2])
def test_only_the_item_whose_file_changed_is_computed_and_earlier_results_stay(workers):
    function = program("f = lambda x: Path('data', x).read_text()")["f"]
    for name in "abc":
        write(f"data/{name}", name)
    first = cached_map(function, "ab", "cache", workers=workers)
    write("data/a", "a")
    write("data/b", "B")
    assert mapped(function, "abc", workers) == (["a", "B", "c"], 2)
    assert list(first) == ["a", "b"]


def test_a_hit_reads_no_input(monkeypatch):
    write("a", "text")
    function = program("f = lambda x: Path(x).read_text()")["f"]
    mapped(function, ["a"])
    Path("a").touch()
    assert mapped(function, ["a"])[1] == 0
    monkeypatch.delattr(fingerprints, "checksum")
    assert mapped(function, ["a"]) == (["text"], 0)


def test_what_it_only_writes_or_never_uses_does_not_count():
    names = program("""
        import random, tempfile
        args, seen, count = argparse.Namespace(n=1, rank=0), [], 0
        def f(x):
            global count
            count += 1
            seen.append(x)
            os.makedirs("out", exist_ok=True)
            with open("log", "a") as log, tempfile.TemporaryDirectory() as folder:
                print(x, file=log)
                Path(folder, "copy").write_text(x)
                return args.n, Path(folder, "copy").read_text(), random.random()
    """)
    write("log", "")
    first = mapped(names["f"])[0]
    names["args"].rank = 1
    assert mapped(names["f"]) == (first, 0)


def test_a_librarys_version_counts(monkeypatch):
    def installed(version):
        write("site-packages/shout.py", "loud = str.upper")
        write("site-packages/shout-0.dist-info/METADATA", "Name: shout\nRequires-Dist: voice>=1")
        write("site-packages/voice-0.dist-info/METADATA", f"Name: voice\nVersion: {version}")
        monkeypatch.syspath_prepend(Path("site-packages").absolute())
        for memoized in (libraries.release_of, libraries._described):
            memoized.cache_clear()
        return program("def f(x):\n import shout\n return shout.loud(x)")["f"]

    assert [mapped(installed(version))[1] for version in (1, 1, 2)] == [2, 0, 2]
    forget("shout")


def test_a_value_that_cannot_be_told_from_another_is_refused():
    source = "import sqlite3; db = sqlite3.connect(':memory:'); f = lambda x: db.total_changes"
    with pytest.raises(UsageError, match="one Connection from another, and there is one in `db`"):
        mapped(program(source)["f"])
    assert not Path("cache").exists()


PREPARE = """
    import argparse, enum, functools, multiprocessing, os, re, sys
    import tokenizers, torch, thinwire

    class Case(enum.Enum):
        LOWER = 1

    STOP, WORD, scale = {"the", "an", "of"}, re.compile(r"\\w+"), 1
    model = tokenizers.models.WordLevel({"cat": 0, "hat": 1, "?": 2}, "?")
    tokenizer = tokenizers.Tokenizer(model)

    def encode(text, options):
        print("computed", flush=True)
        words = [word for word in WORD.findall(text) if word not in STOP and options.case]
        return [scale * tokenizer.encode(word).ids[0] for word in words]

    if __name__ == "__main__":
        multiprocessing.set_start_method("spawn")
        scale = int(sys.argv[1])
        options = argparse.Namespace(case=Case.LOWER, output="logs")
        os.makedirs("logs", exist_ok=True)
        open(f"logs/{os.getpid()}", "w").close()
        function = functools.partial(encode, options=options)
        print(*thinwire.cached_map(function, ["the hat"], "cache", workers=1))
"""


def test_another_process_hits_and_spawned_workers_never_use_other_globals():
    pytest.importorskip("tokenizers")
    command = [sys.executable, script(PREPARE)]
    first = run(*command, 1, PYTHONHASHSEED="1", RANK="0")
    assert first.stdout == "computed\n[1]\n"
    assert first.stderr in ("", "thinwire: encode: 1 of 1\n")  # Progress shows after 10 s.
    assert run(*command, 1, PYTHONHASHSEED="2", RANK="1").stdout == "[1]\n"
    assert run(*command, 5).stdout == "computed\n[5]\n"


@pytest.mark.parametrize("pattern", ["*/*.json", "shared/*.jsonl"])
@pytest.mark.parametrize("damage", ["", "[1]\n", '{"result": 1}'])
def test_an_item_with_a_damaged_record_is_computed_again(pattern, damage):
    mapped(len)
    for path in Path("cache").glob(f"*/{pattern}"):
        path.write_text(damage)
    assert mapped(len) == ([1, 1], 2)


def test_a_full_disk_is_named(workdir):
    Path("small").mkdir()
    source = "import thinwire; thinwire.cached_map(bytes, range(9000, 9099), 'small', workers=1)"
    done = run(*small_disk_or_skip("small", "100k"), sys.executable, "-c", source, status=1)
    assert f"cannot write to the cache {workdir}/small" in done.stderr
    assert "No space left on device" in done.stderr
