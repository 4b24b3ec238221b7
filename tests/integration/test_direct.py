"""The direct route from plain tensors to a port gives what the operator gives, and declines whatever it must."""

import contextlib
import functools
import threading

import numpy as np
import pytest
from api.test_arguments import BAD, K, Q, V
from support.inputs import option_sets

import tilewise
from tilewise import _native

torch = pytest.importorskip("torch")
from tilewise.torch import derivatives, direct, node  # noqa: E402
from tilewise.torch.tensors import from_numpy  # noqa: E402


def on(device, named):
    return {name: from_numpy(x).to(device) if type(x) is np.ndarray else x for name, x in named.items()}


def through_the_operator(device):
    return torch.device(device)  # any mode must see the call


@pytest.fixture
def no_dispatcher(monkeypatch):
    monkeypatch.setattr(derivatives, "dispatch", lambda *_: pytest.fail("the call went through the dispatcher"))


@pytest.fixture(autouse=True, params=["through DLPack", "through attributes"])
def reading(request, monkeypatch):
    """Tensors are read in the second way with a torch that lacks DLPack's table of functions."""
    if request.param == "through attributes":
        monkeypatch.setattr(direct, "_EXCHANGE", None)
    monkeypatch.setattr(direct, "route", functools.cache(direct.route.__wrapped__))
    monkeypatch.setattr(node, "recorder", functools.cache(node.recorder.__wrapped__))


def step(given, **keywords):
    """The results of a call, and the gradients of all that has one."""
    leaves = {name: given[name].detach().requires_grad_() for name in ("q", "k", "v", "bias", "sinks") if name in given}
    out, lse = tilewise.attention(**given | leaves, return_lse=True, **keywords)
    return out, lse, *torch.autograd.grad((out, lse), list(leaves.values()), (out.detach(), torch.ones_like(lse)))


@pytest.mark.parametrize("name", [name for name, options in option_sets().items() if "page_table" not in options])
def test_a_plain_training_step_avoids_the_dispatcher_and_agrees_with_it(device, name, request):
    given = on(device, {"q": Q, "k": K, "v": V} | option_sets()[name])
    with through_the_operator(device):
        want = step(given)
    request.getfixturevalue("no_dispatcher")
    for _ in ("decided", "remembered"):
        torch.testing.assert_close(step(given), want)
        torch.testing.assert_close(tilewise.attention(**given), want[0])


def test_parameters_autocast_and_the_drop_in_avoid_the_dispatcher(device, no_dispatcher):
    q = torch.nn.Parameter(torch.randn(1, 4, 3, 8, device=device))
    mask = torch.ones(3, 3, dtype=torch.bool, device=device)
    with torch.autocast(device, dtype=torch.bfloat16):
        out = tilewise.scaled_dot_product_attention(q, q[:, :2], q[:, :2], mask, scale=0.5, enable_gqa=True)
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and q.grad.dtype == torch.float32


def fits_torch(changes):
    arrays = [x for x in changes.values() if isinstance(x, np.ndarray)]
    plain = all(type(x) is np.ndarray and x.dtype.isnative and x.dtype.kind != "u" for x in arrays)
    return plain and "backend" not in changes


@pytest.mark.parametrize(("changes", "error", "message"), [bad for bad in BAD if fits_torch(bad[0])])
def test_a_bad_call_raises_what_it_does_with_numpy(changes, error, message):
    given = on("cpu", {"q": Q, "k": K, "v": V} | changes)
    indices = {
        name: torch.tensor(x)
        for name, x in changes.items()
        if name in ("kv_lens", "page_table", "q_offset") and isinstance(x, list) and error is ValueError
    }
    for _ in ("decided", "remembered"):
        with pytest.raises(error, match=message):
            tilewise.attention(**given | indices)


def test_what_is_remembered_of_one_call_never_serves_another(device):
    x = torch.randn(2, 2, 2, 8, device=device)
    for q in (x, x.transpose(1, 2), x.half(), x.clone().requires_grad_(), x):
        for mode in (torch.no_grad, contextlib.nullcontext, torch.inference_mode):
            with mode():
                ours, drop_in = tilewise.attention(q, q, q), tilewise.scaled_dot_product_attention(q, q, q)
                want = torch.nn.functional.scaled_dot_product_attention(q, q, q)
            assert ours.is_contiguous() and ours.requires_grad == drop_in.requires_grad == want.requires_grad
            torch.testing.assert_close((ours, drop_in), (want, want), atol=4e-3, rtol=4e-3)


def test_it_remembers_a_bounded_number_of_forms(monkeypatch):
    monkeypatch.setattr(direct, "_MOST_REMEMBERED", 4)
    for n in range(101, 111):
        tilewise.attention(*[torch.ones(1, 1, n, 3)] * 3)
    assert 1 <= len(direct._remembered) <= 4


def test_outputs_are_poisoned_every_time(monkeypatch):
    q, filled = torch.ones(1, 1, 2, 4), []
    tilewise.attention(q, q, q)
    monkeypatch.setattr(torch.Tensor, "fill_", lambda x, value: filled.append(value) or x, raising=False)
    with _native.poisoned_outputs():
        tilewise.attention(q, q, q), tilewise.attention(q, q, q)
    assert len(filled) == 2 and np.isnan(filled).all()


def test_tensors_whose_memory_does_not_hold_their_values(device):
    x = torch.randn(1, 2, 3, 8, device=device, requires_grad=True)
    torch.testing.assert_close(tilewise.attention(x, x, torch._neg_view(x)), -tilewise.attention(x, x, x))
    zeros = torch._efficientzerotensor(x.shape, device=device)
    assert not torch.autograd.grad(tilewise.attention(x, x, x), x, zeros)[0].any()

    _, pull_back = torch.func.vjp(lambda q: tilewise.attention(q, q, q), x)  # it keeps wrappers of a finished transform
    torch.testing.assert_close(pull_back(x), torch.autograd.grad(tilewise.attention(x, x, x), x, x))


def test_a_tensor_on_another_device_is_never_read(device):
    x = torch.ones(1, 1, 2, 4, device=device)
    for other in {"meta", "cpu"} - {device}:
        with pytest.raises(ValueError, match=f"v is on {other}"):
            tilewise.attention(x, x, torch.ones(2, 1, 2, 4, device=other)[1:])


def test_compiled_autograd():
    def train(x):
        tilewise.attention(x, x, x, causal=True).square().sum().backward()

    leaves = [torch.ones(1, 2, 3, 8).cumsum(2).div(4).requires_grad_() for _ in range(2)]
    train(leaves[0])
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        train(leaves[1])
    assert torch.equal(leaves[0].grad, leaves[1].grad)


def test_a_subclass_sees_the_operator():
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.ones(1, 1, 2, 4)
    assert type(tilewise.attention(x, x, x.as_subclass(Watching))) is Watching and "tilewise.attention" in seen


def test_a_transform_of_the_backward_pass_alone(device):
    x = torch.randn(1, 2, 3, 8, device=device, requires_grad=True)
    out, douts = tilewise.attention(x, x, x), torch.randn(3, *x.shape, device=device)

    def pull_back(dout):
        return torch.autograd.grad(out, x, dout, retain_graph=True)[0]

    torch.testing.assert_close(torch.vmap(pull_back)(douts), torch.stack([pull_back(dout) for dout in douts]))


def test_autograd_notices_a_changed_input_or_result():
    for changed in range(2):
        x = torch.ones(1, 1, 2, 4, requires_grad=True) * 2
        out = tilewise.attention(x, x, x)
        (x, out)[changed].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_export_holds_the_operator_and_takes_other_lengths():
    class Model(torch.nn.Module):
        def forward(self, x):
            q = x.transpose(1, 2)
            return tilewise.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2).view(2, -1, 32)

    program = torch.export.export(Model(), (torch.randn(2, 6, 4, 8),), dynamic_shapes=[{1: torch.export.Dim("n")}])
    x = torch.randn(2, 11, 4, 8)
    assert "tilewise.attention" in program.graph_module.code and torch.equal(program.module()(x), Model()(x))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_new_thread_on_a_stream_of_its_own(device):
    q, found = torch.randn(2, 4, 300, 64, device=device, dtype=torch.bfloat16), []
    want = tilewise.attention(2 * q, q, q, causal=True)
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            late = torch.zeros_like(q)
            torch.cuda._sleep(10_000_000)
            found.append(tilewise.attention(late.add_(q, alpha=2), q, q, causal=True))
        stream.synchronize()

    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    assert torch.equal(found[0], want)
