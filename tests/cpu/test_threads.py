"""The thread pool, as a Python program meets it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.inputs import qkv

import tilewise


def both_passes(q, k, v, **options):
    out, lse = tilewise.attention(q, k, v, **options, return_lse=True)
    dq, dk, dv, *_ = tilewise.attention_backward(out, q, k, v, out, lse, **options)
    return b"".join(x.tobytes() for x in (out, lse, dq, dk, dv))


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (100, 30)}], ids=["full", "causal", "window"])
@pytest.mark.parametrize("nq, nk", [(700, 700), (1, 9000), (70, 9000)])
def test_one_head_has_the_same_bits_on_any_number_of_threads(tuned, nq, nk, options):
    inputs = qkv(b=1, hq=1, hkv=1, nq=nq, nk=nk, d=32, dv=32, dtype="bfloat16")
    answers = set()
    for threads in (1, 2, 7):
        tilewise.set_num_threads(threads)
        answers.add(both_passes(*inputs, **options, backend=tuned))
    assert len(answers) == 1


def test_eight_concurrent_callers_get_the_same_bits():
    tilewise.set_num_threads(3)
    inputs = [qkv(nq=150, nk=200, d=64, dv=64, seed=seed) for seed in range(8)]
    alone = [both_passes(*x) for x in inputs]
    with ThreadPoolExecutor(8) as callers:
        assert list(callers.map(lambda x: both_passes(*x), inputs * 3)) == alone * 3


def test_a_child_forked_during_a_call_gets_the_same_bits_and_threads_of_its_own(script):
    statuses = script("""
        import os, threading, numpy as np, tilewise
        tilewise.set_num_threads(4)
        x = np.random.default_rng(0).standard_normal((1, 4, 256, 64), np.float32)
        want = tilewise.attention(x, x, x).tobytes()
        def keep_busy():
            while not done.is_set():
                tilewise.attention(x, x, x)
        done, busy = threading.Event(), threading.Thread(target=keep_busy)
        busy.start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                same = tilewise.attention(x, x, x).tobytes() == want
                os._exit(0 if same and len(os.listdir("/proc/self/task")) == 4 else 1)
            print(os.waitpid(child, 0)[1], end="")
        done.set()
    """)
    assert statuses == "0" * 10


def test_a_tiny_call_starts_no_thread(script):
    started = script("""
        import os, numpy as np, tilewise
        tilewise.set_num_threads(8)
        x, before = np.ones((1, 4, 16, 64), np.float32), len(os.listdir("/proc/self/task"))
        tilewise.attention(x, x, x)
        print(len(os.listdir("/proc/self/task")) - before)
    """)
    assert started == "0"


@pytest.mark.parametrize("backend", ["cpu", "cpu:plain"])
def test_ctrl_c_stops_a_call_that_would_take_hours(script, backend):
    source = """
        import os, signal, sys, threading, time, numpy as np, tilewise
        tilewise.set_num_threads(2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        q, small = np.ones((1, 1, 4096, 64), np.float32), np.ones((1, 4, 256, 64), np.float32)
        k = np.broadcast_to(q[:, :, :1], (1, 1, 2**30, 64))
        sent = []
        threading.Timer(0.3, lambda: (sent.append(time.monotonic()), os.kill(os.getpid(), signal.SIGINT))).start()
        try:
            tilewise.attention(q, k, k, backend=sys.argv[1])
        except KeyboardInterrupt:
            print(time.monotonic() - sent[0])
        assert (tilewise.attention(small, small, small) == 1).all()
    """
    assert float(script(source, backend)) < 1.5


def test_torch_tensors_run_on_torchs_threads_except_in_a_forked_child(script):
    pytest.importorskip("torch")
    printed = script("""
        import os, signal, torch
        torch.set_num_threads(3)
        x = torch.randn(1, 4, 256, 64)
        (x + x).sum()  # starts torch's threads, which a child then lacks
        def new_threads_and_bits(threads):
            import tilewise
            tilewise.set_num_threads(threads)
            before = len(os.listdir("/proc/self/task"))
            bits = tilewise.attention(x, x, x).numpy().tobytes()
            return len(os.listdir("/proc/self/task")) - before, hash(bits)
        def in_a_child():
            if (child := os.fork()) == 0:
                signal.alarm(60)
                print(*new_threads_and_bits(3), flush=True)
                os._exit(0)
            os.waitpid(child, 0)
        in_a_child()  # which imports tilewise for the first time
        print(*new_threads_and_bits(3), flush=True)
        in_a_child()
        print(*new_threads_and_bits(4))
    """)
    started, bits = zip(*map(str.split, printed.splitlines()), strict=True)
    assert started == ("2", "0", "2", "3") and len(set(bits)) == 1


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_short_tasks_that_are_taken_in_runs_are_each_done(threads):
    q, k, v = np.random.default_rng(0).standard_normal((3, 131, 3, 21, 24), np.float32)
    tilewise.set_num_threads(threads)
    out = tilewise.attention(q, k, v, out=np.full_like(q, np.nan))
    tilewise.assert_close(out, q, k, v)
