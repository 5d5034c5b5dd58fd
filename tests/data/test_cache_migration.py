"""Results of format 1 are adopted where that is safe, and computed again where it is not."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch

from thinwire import cached_map
from thinwire.data.cache import migration, result_files
from thinwire.data.digest import digest

STORED = Path(__file__).with_name("stored")

needs_same_bytecode = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the stored keys hold the bytecode of Python 3.11"
)


@pytest.fixture(autouse=True)
def user(workdir, monkeypatch):
    """Of three items, the first and the last are checked."""
    monkeypatch.setattr(migration, "_CHECKED_ITEMS", 2)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delenv("LENGTH", raising=False)
    monkeypatch.syspath_prepend(STORED)
    monkeypatch.syspath_prepend(workdir)
    shutil.copytree(STORED / "cache-format-1", "cache")
    module = importlib.import_module("preprocessing")
    module.write_inputs()
    importlib.invalidate_caches()
    yield module
    for name in ("preprocessing", "own_helper"):
        sys.modules.pop(name, None)


def mapped(user, case, workers=0):
    """The results, and whether the middle item was computed."""
    function, items, settings = user.CALLS[case]
    user.calls.clear()
    results = list(cached_map(function, items, "cache", settings=settings, workers=workers))
    return results, items[1] in user.calls


def fresh(user, case):
    function, items, _ = user.CALLS[case]
    return list(map(function, items))


def old_files(name):
    """Those of one function."""
    found = (STORED / "cache-format-1").glob(f"{name}-*/*/*.safetensors")
    return ["cache" / path.relative_to(STORED / "cache-format-1") for path in found]


def test_old_files_stay_as_they_are_and_are_not_needed_afterwards(capsys):
    old = {path: path.read_bytes() for path in old_files("len")}
    assert list(cached_map(len, ["one", "three"], "cache", workers=0)) == [3, 5]
    assert "has taken over 2 results" in capsys.readouterr().err
    assert all(path.read_bytes() == data for path, data in old.items())
    shutil.rmtree(next(iter(old)).parents[1])
    assert list(cached_map(len, ["one", "three"], "cache", workers=0)) == [3, 5]
    assert len(list(Path("cache").glob("len-*/*/*.safetensors"))) == 2


@needs_same_bytecode
@pytest.mark.parametrize("case", ["object", "log", "files", "folders", "file in settings"])
def test_results_are_adopted_once(user, case):
    results, was_computed = mapped(user, case)
    assert not was_computed
    assert digest(results) == digest(fresh(user, case))
    mapped(user, case)
    assert not user.calls


@needs_same_bytecode
@pytest.mark.parametrize("workers", [0, 1])
def test_random_results_keep_their_draws(user, workers):
    old = sorted(result_files.read_result(path, 1) for path in old_files("drawn"))
    assert mapped(user, "random", workers) == (old, False)


@needs_same_bytecode
@pytest.mark.parametrize(
    ("case", "file"),
    [
        ("files", "bcdef.txt"),
        ("missing file", "later.txt"),
        ("folders", "clips/bcdef/more"),
        ("file in settings", "words"),
    ],
)
def test_an_adopted_result_follows_its_files(user, case, file):
    before, was_computed = mapped(user, case)
    assert not was_computed
    # With the size and the time that it had, so that format 1's key finds the old result again.
    user.write(file, "new" if file == "words" else "newer")
    assert mapped(user, case)[0] == fresh(user, case) != before


CHANGES = {
    "flag": lambda user, patch: patch.setattr(user.args, "length", 4),
    "global": lambda user, patch: patch.setattr(user, "length", 4),
    "argv": lambda user, patch: patch.setattr(sys, "argv", ["prepare.py", "--long"]),
    "bound file": lambda user, patch: user.write("words", "newer", time=2),
    "helper": lambda user, patch: user.write("own_helper.py", "def clean(text): return text[::-1]"),
    "special method": lambda user, patch: patch.setattr(user.Cutter, "__getitem__", lambda _, x: x),
    "variable": lambda user, patch: patch.setenv("LENGTH", "4"),
    "derived path": lambda user, patch: user.write("bcdef.txt", "longer", time=2),
}


@needs_same_bytecode
@pytest.mark.parametrize("case", CHANGES)
def test_a_change_that_the_checked_items_do_not_show(user, case, monkeypatch, capsys):
    CHANGES[case](user, monkeypatch)
    assert mapped(user, case) == (fresh(user, case), True)
    assert "cannot reuse the results" in capsys.readouterr().err


@needs_same_bytecode
def test_a_checked_item_that_differs_stops_it_even_after_an_interruption(user, monkeypatch):
    def interrupt(message):
        raise KeyboardInterrupt(message)

    user.write("g.txt", "h")
    with monkeypatch.context() as patch:
        patch.setattr(migration, "say", interrupt)
        with pytest.raises(KeyboardInterrupt, match="another result for item 2"):
            mapped(user, "files")
    assert mapped(user, "files") == (["a", "bcdef", "h"], True)


@needs_same_bytecode
def test_a_later_version_of_the_function_adopts_nothing(user, monkeypatch):
    assert not mapped(user, "object")[1]
    monkeypatch.setattr(torch, "get_default_dtype", lambda: torch.float64)
    assert mapped(user, "object")[1]


@needs_same_bytecode
def test_a_damaged_result_is_computed_again(user):
    (path,) = (each for each in old_files("logged") if result_files.read_result(each, 1) == "bcdef")
    path.write_bytes(path.read_bytes().replace(b"bcdef", b"wrong"))
    assert mapped(user, "log") == (user.TEXTS, True)
