import subprocess
import sys
import textwrap

import pytest

import tilewise
from tilewise import _native


@pytest.fixture(autouse=True)
def restore_thread_count(monkeypatch):
    monkeypatch.setattr(_native, "_threads", _native._threads)


@pytest.fixture(params=[name for name in tilewise.backends() if name.startswith("cpu:")])
def path(request):
    """Each path that can run here."""
    return request.param


@pytest.fixture(params=[name for name in tilewise.backends() if name.startswith("cpu:") and name != "cpu:plain"])
def tuned(request):
    """Each SIMD path that can run here."""
    return request.param


@pytest.fixture
def script():
    """Runs Python source in a process of its own, and returns what it printed."""

    def run(source, *arguments):
        command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
