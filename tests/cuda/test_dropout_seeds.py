"""The seed that dropout draws by default stays on the GPU, and follows torch's generator there."""

import pytest
from support.gpu import needs

import tilewise

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tilewise.flash_attn import flash_attn_func, flash_attn_varlen_func  # noqa: E402

N = 64


def varlen(q, k, v):
    starts = torch.arange(3, dtype=torch.int32, device="cuda") * N
    tokens = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    return flash_attn_varlen_func(*tokens, starts, starts, N, N, 0.5).unflatten(0, (2, N)).transpose(1, 2)


CALLS = {
    "attention": lambda q, k, v: tilewise.attention(q, k, v, dropout=0.5),
    "sdpa": lambda q, k, v: tilewise.scaled_dot_product_attention(q, k, v, dropout_p=0.5),
    "flash_attn": lambda *inputs: flash_attn_func(*(x.transpose(1, 2) for x in inputs), 0.5).transpose(1, 2),
    "varlen": varlen,
}
WRAPPERS = {
    "plain": lambda function: function,
    "compiled": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
    "checkpoint": lambda function: lambda *inputs: checkpoint(function, *inputs, use_reentrant=False),
    "reentrant": lambda function: lambda *inputs: checkpoint(function, *inputs, use_reentrant=True),
}


@pytest.fixture(autouse=True)
def gpu():
    needs("cuda:sm80")


def masks_of(attend):
    """The masks of the two passes. With equal scores and the identity for v and dout, they are `out` and `dv`."""
    v = torch.eye(N, dtype=torch.bfloat16, device="cuda").repeat(2, 2, 1, 1).requires_grad_()
    out = attend(torch.zeros_like(v), torch.zeros_like(v), v)
    out.backward(v.detach())
    return torch.stack([out.detach(), v.grad.mT]) > 0


def assert_fresh_and_shared(draws):
    for forward, backward in draws:
        assert torch.equal(forward, backward) and 0.45 < forward.float().mean() < 0.55
    assert 0.45 < (draws[0] == draws[1]).float().mean() < 0.55


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("call", CALLS)
def test_a_seeded_run_repeats_and_both_passes_share_each_mask(call, wrapper):
    attend, runs = WRAPPERS[wrapper](CALLS[call]), []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append(torch.stack([masks_of(attend), masks_of(attend)]))
    assert torch.equal(*runs)
    assert_fresh_and_shared(runs[0])


@pytest.mark.parametrize("call", CALLS)
def test_each_replay_of_a_graph_draws_another_mask(call):
    graph, runs = torch.cuda.CUDAGraph(), []
    masks_of(CALLS[call])
    with torch.cuda.graph(graph):
        masks = masks_of(CALLS[call])
    for _ in range(2):
        torch.manual_seed(5)
        runs.append(torch.stack([graph.replay() or masks.clone() for _ in range(2)]))
    assert torch.equal(*runs)
    assert_fresh_and_shared(runs[0])
