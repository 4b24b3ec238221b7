"""The example kernels conform, and docs/guide.md says what really happens."""

import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import tilewise
from tilewise.cli import main

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def words(text):
    """Without line breaks and figures, which move with the width of the terminal and the size of the catalogue."""
    return " ".join(re.sub(r"\d+(\.\d+)?", "0", text).split())


def test_the_guide_goes_from_failing_to_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    kernel, statuses = tmp_path / "my_kernel.py", []
    for language, block in re.findall(
        r"^```(\w+)\n(.*?)^```", (ROOT / "docs/guide.md").read_text("utf-8"), re.M | re.S
    ):
        if language == "python" and not kernel.exists():
            kernel.write_text(block)
        elif language == "diff":
            old, new = ("".join(line[1:] for line in block.splitlines(True) if line[0] != other) for other in "+-")
            assert old in kernel.read_text()
            kernel.write_text(kernel.read_text().replace(old, new))
        elif language == "console":
            command, _, shown = block.partition("\n")
            statuses.append(main(shlex.split(command.removeprefix("$ tilewise"))))
            printed = words(capsys.readouterr().out)
            assert [part for part in shown.split("...") if words(part) not in printed] == []
    assert statuses == [1, 1, 1, 0]
    assert (EXAMPLES / "numpy_kernel.py").read_text().endswith(kernel.read_text())


def test_the_cpp_runner_conforms(tmp_path, monkeypatch):
    compiler = shutil.which("c++") or pytest.skip("no C++ compiler")
    subprocess.run([compiler, "-O2", "-std=c++17", EXAMPLES / "runner.cpp", "-o", tmp_path / "runner"], check=True)
    (tmp_path / "données").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "données"))
    report = tilewise.assert_conforms(cmd=[tmp_path / "runner"], quick=True, strict=True, seed=1)
    assert set(report.declared.options) == {"causal", "scale"}


def test_the_triton_kernel_conforms():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no GPU")
    pytest.importorskip("triton")
    limits = {"dtypes": ["float16", "bfloat16"], "head_dims": [64, 128], "equal_dims": True}
    tilewise.assert_conforms(f"{EXAMPLES}/triton_kernel.py:attention", arrays="torch", device="cuda", seed=1, **limits)
