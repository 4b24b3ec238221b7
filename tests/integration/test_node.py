"""The native autograd node takes the usual backward pass, and hands every other one over whole."""

import contextlib
import functools
import gc
import sys
import weakref

import pytest

import tilewise
from tilewise import _native

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tilewise.torch import derivatives, node  # noqa: E402


@pytest.fixture
def handed_over(monkeypatch):
    """Gains an item for each backward pass that the node leaves to Python."""
    calls, general = [], derivatives.gradients_of_saved
    monkeypatch.setattr(derivatives, "gradients_of_saved", lambda *given: calls.append(None) or general(*given))
    monkeypatch.setattr(node, "recorder", functools.cache(node.recorder.__wrapped__))
    return calls


@pytest.fixture
def leaves(device):
    torch.manual_seed(0)
    shapes = (2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), (2, 5, 7)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def assert_gradients(out, leaves, dout, **keywords):
    exact = [x.detach().cpu().double().requires_grad_(x.requires_grad) for x in leaves]
    want = torch.nn.functional.scaled_dot_product_attention(*exact)
    want = torch.autograd.grad(want, [x for x in exact if x.requires_grad], dout.cpu().double())
    got = torch.autograd.grad(out, [x for x in leaves if x.requires_grad], dout, **keywords)
    torch.testing.assert_close([x.cpu().double() for x in got], want, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("needed", ["qkvb", "qkv", "k", "b", "vb"])
def test_the_usual_pass_stays_native(leaves, handed_over, needed):
    for name, x in zip("qkvb", leaves, strict=True):
        x.requires_grad_(name in needed)
    for _ in ("decided", "remembered"):
        out = tilewise.scaled_dot_product_attention(*leaves)
        assert_gradients(out, leaves, torch.randn_like(out))
    assert not handed_over


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "setting", [deterministic, _native.poisoned_outputs, torch.autograd.forward_ad.dual_level, torch.profiler.profile]
)
def test_a_setting_that_begins_after_the_forward_pass(leaves, handed_over, setting):
    out = tilewise.scaled_dot_product_attention(*leaves)
    with torch.autograd.set_multithreading_enabled(False), setting():
        assert_gradients(out, leaves, torch.randn_like(out))
    assert len(handed_over) == 1


def test_a_gradient_with_strided_rows_and_one_that_is_recorded(leaves, handed_over):
    out = tilewise.scaled_dot_product_attention(*leaves)
    assert_gradients(out, leaves, out.new_ones(()).expand_as(out), retain_graph=True)
    assert_gradients(out, leaves, torch.randn_like(out), create_graph=True)
    assert len(handed_over) == 2


def test_a_checkpoint_is_unpacked_once_by_a_pass_that_is_declined_late(leaves, handed_over):
    out = checkpoint(tilewise.scaled_dot_product_attention, *leaves, use_reentrant=False)
    with torch.no_grad():
        dout = torch._neg_view(torch.randn_like(out))
    assert_gradients(out, leaves, dout)
    assert len(handed_over) == 1


def test_a_step_keeps_nothing_alive(leaves):
    def step():
        out, lse = tilewise.attention(*leaves[:3], bias=leaves[3][None], scale=scale, return_lse=True)
        dout = torch.ones_like(out)
        gradients = torch.autograd.grad((out, lse), leaves, (dout, torch.ones_like(lse)))
        return [weakref.ref(x) for x in (out, lse, dout, out.grad_fn, *gradients)]

    scale = float("0.375")
    step()
    gc.disable()  # a cycle would hold a GPU's memory until the next collection
    try:
        counts = [sys.getrefcount(x) for x in (scale, *leaves)]
        assert not any(ref() is not None for ref in step())
        assert counts == [sys.getrefcount(x) for x in (scale, *leaves)]
    finally:
        gc.enable()
