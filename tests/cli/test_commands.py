import re
import subprocess
import sys

import matplotlib.image
import pytest

from gengap_fast.cli import trial
from gengap_fast.cli.main import main
from gengap_fast.kernels import cpu, selfcheck


@pytest.mark.slow
def test_the_demo_runs_all_three_kernels_on_real_digits(tmp_path, capsys):
    out = tmp_path / "new" / "folder"
    assert main(["demo", "--out", str(out)]) == 0
    printed = capsys.readouterr().out

    def number(before):
        return float(re.search(rf"{re.escape(before)} *(-?[\d.]+)", printed)[1])

    assert "Back end: cpu" in printed
    assert number("on them, and") > 95
    assert 0 < number("d(f,g) from the start to the end:") < 8
    assert number("zeta, as a mean:") > 0
    assert number("within classes:") > 5 * abs(number("between classes:"))
    assert len(re.findall(r"^\d(?: +\d\.\d\de-\d\d){10}$", printed, re.MULTILINE)) == 10
    pictures = [matplotlib.image.imread(path) for path in out.glob("*.png")]
    assert [picture.std() > 0.1 for picture in pictures] == [True] * 3
    page = (out / "report.html").read_text("utf-8")
    assert (page.count("data:image/svg+xml"), "left out</td>" in page) == (5, False)
    assert all(f">{name}.weight<" in page for name in ("conv1", "conv2", "hidden", "head"))


@pytest.mark.slow
def test_the_doctor_as_a_module(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    printed = subprocess.check_output([sys.executable, "-m", "gengap_fast", "doctor"], text=True)
    assert re.search(rf"instruction set: +{cpu.instruction_set()}\n", printed)
    for kernel in selfcheck.KERNELS:
        assert re.search(rf"{kernel}( +ok)+\n", printed)


def test_the_doctor_finds_a_wrong_kernel(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "dense_gram", lambda *args: None)
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert re.search(r"dense_gram +FAILED", printed)
    assert printed.count("FAILED") == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_sound", [True, False])
def test_the_full_doctor_finds_a_kernel_that_is_wrong_only_in_whole_calls(
    monkeypatch, capsys, is_sound
):
    def drifting(out, *operands, sound=cpu.factored_gram, **options):
        sound(out, *operands, **options)
        out *= 1 if is_sound or len(out) < 100 else 1.001

    monkeypatch.setattr(cpu, "factored_gram", drifting)
    # The test above checks each kernel alone.
    monkeypatch.setattr(selfcheck, "KERNELS", ())
    monkeypatch.setattr(trial, "_ROUNDS", 1)
    if not is_sound:
        model, (x, y), weights = trial._subject()
        smaller = trial._Subject(model, (x[:120], y[:120]), weights[:, :1])
        monkeypatch.setattr(trial, "_subject", lambda: smaller)
    assert main(["doctor", "--full"]) == (0 if is_sound else 1)
    printed = capsys.readouterr().out
    for call in ("layer_angle_distance", "gradient_gram", "class_sensitivity"):
        assert re.search(rf"{call} +auto +\de[-+]\d\d +[\d.]+ ms +[\d.]+x", printed)
    assert ("gradient_gram (auto, cpu) is off" in printed) != is_sound


@pytest.mark.parametrize(
    ("arguments", "backend", "message"),
    [
        ([], "", "required"),
        (["dmeo"], "", "dmeo"),
        (["demo", "--out", __file__], "", "File exists"),
        (["doctor"], "fast", "GENGAP_BACKEND is 'fast'"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(monkeypatch, capsys, arguments, backend, message):
    monkeypatch.setenv("GENGAP_BACKEND", backend)
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert (exit_info.value.code, message in line) == (2, True)
