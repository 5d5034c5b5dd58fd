"""`make quality`, on one job."""

import re
import sys

import pytest

from quality import data
from support.commands import ROOT, run


@pytest.mark.skipif(not data.FASHION_MNIST.exists(), reason="needs dataset-fashion-mnist")
def test_it_passes_a_gentle_method_fails_a_harsh_one_and_goes_on_where_it_stopped(
    tmp_path, monkeypatch
):
    def judge(*methods, status):
        flags = ["--jobs", "table-sgd", "--ranks", "2", "--folder", tmp_path]
        return run(sys.executable, "-m", "quality", *flags, "--methods", *methods, status=status)

    monkeypatch.chdir(ROOT)
    assert "1 of 1 pass" in judge("int8", status=0).stdout
    done = judge("int8", "topk:density=0.0001", status=1)
    assert re.search(r"% at 3\.9× +\+[\d.]+% at [\d.]+× FAILS", done.stdout)
    assert re.findall(r"table-sgd, (\w+)", done.stderr) == ["topk"] * 3
