"""The whole command, against real and really broken installations."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from support.commands import ROOT, in_process
from support.trees import CPU, ROCM, python_with, write
from thinwire.diagnose.doctor.examination import examine

pytestmark = pytest.mark.usefixtures("workdir")


def findings_for(torch, *, version=CPU, **python):
    files = {"torch/__init__.py": torch, "torch/version.py": version}
    diagnosis = examine(None, python_with("env", files, **python), 1, root=Path("root"))
    return [finding for finding in diagnosis.findings if finding.severity == "error"]


def test_this_installation_passes_every_trial(monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", "/somewhere/else")
    # An empty root leaves out this machine's own limits, which a container may have set low.
    diagnosis = examine(ROOT / "examples/compress.py", None, 60, root=Path("root"))
    about_the_host = ("network-misconfigured", "disk-full", "too-many-open-files")
    *healthy, other = (
        finding for finding in diagnosis.findings if finding.id not in about_the_host
    )
    assert all(finding.id == "no-failure" for finding in healthy)
    assert "thinwire doctor --python /somewhere/else/bin/python" in other.fix


def test_story_1_counting_devices_spins_for_ever():
    torch = """
        import re
        class cuda:
            def device_count():
                re.match("(a*)*b", "a" * 99)
    """
    finding = findings_for(torch)[0]
    assert (finding.id, finding.headline) == ("import-hang", "counting devices never finished")
    assert "  torch/__init__.py:5 in device_count" in finding.evidence
    assert "pip install torch --index-url" in finding.fix


def test_story_2_a_rocm_wheel_that_aborts_is_one_finding():
    write("root", {"sys/class/drm/card0/device/vendor": "0x8086"})
    torch = "import os; os.write(2, b'  what():  HIP error: hipErrorNoDevice\\n'); os.abort()"
    (finding,) = findings_for(torch, version=ROCM)
    assert finding.id == "wrong-gpu-vendor-build"
    assert "hipErrorNoDevice" in finding.evidence[-1]
    assert finding.fix.endswith("whl/cpu")


@pytest.mark.parametrize(
    ("torch", "cause"),
    [
        ("import ctypes; ctypes.string_at(0)", "native-crash"),
        ("import ctypes; ctypes.CDLL('libcaffe2_nvrtc.so')", "missing-shared-library"),
        ("raise ImportError('numpy.core.multiarray failed to import')", "missing-module"),
        ("import time; time.sleep(99)", "import-hang"),
        ("import os; os._exit(0)", "no-known-cause"),
    ],
)
def test_an_import_that_fails(torch, cause):
    assert [finding.id for finding in findings_for(torch)] == [cause]


def test_python_3_6_is_examined_and_left_untouched():
    candidates = [shutil.which("python3.6"), *Path.home().glob(".pyenv/versions/3.6*/bin/python")]
    working = (
        each
        for each in candidates
        if each and not subprocess.run([each, "-V"], capture_output=True).returncode
    )
    if not (old := next(working, None)):
        pytest.skip("needs Python 3.6")
    (finding,) = findings_for(
        "raise ImportError('libmkl.so: cannot open shared object file')", python=old
    )
    assert finding.id == "missing-shared-library"
    assert "conda create" in finding.fix
    assert not list(Path("env").rglob("*.pyc"))


def test_the_command():
    python_with("env", {})
    report = json.loads(in_process("doctor", "--python", "env", "--json", status=1).stdout)
    assert (report["cause"], report["rank"]) == ("missing-module", None)
    for flags, message in [
        ("--python nowhere", "is not a Python that can be run"),
        ("--python true", "does not run as Python 3.6"),
        ("absent.py", "there is no file 'absent.py'"),
        ("--timeout 0", "above 0"),
    ]:
        assert message in in_process("doctor", *flags.split(), status=2).stderr
