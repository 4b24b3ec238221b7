"""One process of the ring test. Every process makes the whole problem, and judges its own part of the answer."""

import itertools
import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tilewise import distributed
from tilewise.distributed import ring_attention
from tilewise.reference.budget.expect import expect
from tilewise.reference.budget.verdict import Expected, judge
from tilewise.reference.contract.arrays import to_numpy
from tilewise.reference.contract.call import Call
from tilewise.reference.contract.formats import DTYPES
from tilewise.torch.ring import Ring
from tilewise.torch.tensors import from_numpy


def part_of(lengths, group=None):
    rank = dist.get_rank(group)
    return np.s_[:, :, sum(lengths[:rank]) : sum(lengths[: rank + 1])]


def check(group, queries, keys, dtype, options):
    rows, columns, nq, nk = part_of(queries, group), part_of(keys, group), sum(queries), sum(keys)
    random = np.random.default_rng(0)
    shapes = (2, 4, nq, 16), (2, 2, nk, 16), (2, 2, nk, 8), (2, 4, nq, 8)
    *whole, dout = (random.standard_normal(shape).astype(DTYPES[dtype]) for shape in shapes)
    q, k, v = (from_numpy(x[mine]).requires_grad_() for x, mine in zip(whole, (rows, columns, columns), strict=True))
    out = ring_attention(q, k, v, group=group, **options)
    out.backward(from_numpy(dout[rows]))
    expected = expect(Call(*whole, options, dout=dout))
    for name, got in {"out": out, "dq": q.grad, "dk": k.grad, "dv": v.grad}.items():
        mine = rows if name in ("out", "dq") else columns
        verdict = judge(to_numpy(got), Expected(*(x[mine] for x in expected[name])))
        assert got.dtype == q.dtype and verdict.passes(), (name, queries, keys, dtype, options, verdict)


def check_huge_ties(lengths, score):
    """Every key has the same score, so large that float32 cannot add log(keys) to it."""
    mine, n = part_of(lengths), sum(lengths)
    values = torch.arange(4.0 * n).reshape(1, 1, n, 4)
    q, k = (torch.tensor([x, 0, 0, 0]).expand(1, 1, n, 4)[mine] for x in (score / 2**15, 2.0**15))
    v = values[mine].clone().requires_grad_()
    out = ring_attention(q, k, v, scale=1.0)
    out.sum().backward()
    torch.testing.assert_close(out, values.mean(2, keepdim=True).expand_as(out))
    torch.testing.assert_close(v.grad, torch.ones_like(v))


def check_causal_schedule(size, n=8):
    """Every process computes as many scores at every step, while the transfers of that step are under way."""
    events, pass_on = [], Ring.pass_on

    def passing_on(ring, tensors, step):
        events.append("send")
        arrival = pass_on(ring, tensors, step)
        return lambda: (events.append("wait"), arrival())[1]

    def counting(name, first):
        def counted(*tensors, q_offset, **options):
            nq, nk = (x.shape[2] for x in tensors[first : first + 2])
            events.append(int(torch.ones(nq, nk).tril(q_offset).sum()))
            return function(*tensors, q_offset=q_offset, **options)

        function = getattr(distributed, name)
        return mock.patch.object(distributed, name, counted)

    q = torch.randn(1, 1, n, 4, requires_grad=True)
    with mock.patch.object(Ring, "pass_on", passing_on), counting("attention", 0), counting("attention_backward", 1):
        ring_attention(q, q, q, causal=True).sum().backward()

    steps, under_way = [], 0  # the scores of each step, and the transfers beside them
    for kind, group in itertools.groupby(events, type):
        found = list(group)
        if kind is str:
            under_way += found.count("send") - found.count("wait")
        else:
            steps.append((sum(found), under_way))
    own, other = n * (n + 1) // 2, n * n // 2
    forward = [(own, 1), *[(other, 1)] * (size - 2), (other, 0)]
    backward = [(own, 1), *[(other, 2)] * (size - 2), (other, 1)]
    assert steps == forward + backward, steps


if __name__ == "__main__":
    dist.init_process_group("gloo")
    size = dist.get_world_size()
    even, uneven, sparse = [24] * size, [5, 33, 18, 1][:size], [0, 9, 4, 0][:size]
    for queries, keys in ((even, even), (uneven, uneven), (sparse, sparse), (sparse, uneven), (uneven, sparse)):
        for dtype in ("float32", "bfloat16"):
            for options in ({}, {"causal": True, "scale": 0.4}):
                check(None, queries, keys, dtype, options)
    for score in (2.0**30, -(2.0**30), 2.0**100):
        check_huge_ties(uneven, score)
    check_causal_schedule(size)
    without_first = dist.new_group(list(range(1, size)))
    if dist.get_rank() > 0:
        check(without_first, *[[7] * (size - 1)] * 2, "float32", {"causal": True})
    else:
        with pytest.raises(ValueError, match="group lacks this process"):
            ring_attention(*[torch.ones(1, 1, 2, 4)] * 3, group=without_first)
    with pytest.raises(ValueError, match="only their lengths may differ"):
        ring_attention(*[torch.ones(1, 1, 2, 4, dtype=torch.float16 if dist.get_rank() else torch.bfloat16)] * 3)
    with pytest.raises(ValueError, match="causal=True"):
        ring_attention(*[torch.ones(1, 1, 2, 4)] * 3, causal=dist.get_rank() == 0)
    for narrow in (torch.int8, torch.float16):
        with pytest.raises(TypeError, match="it must be float32, as q is"):
            ring_attention(torch.ones(1, 1, 2, 4), *[torch.ones(1, 1, 2, 4, dtype=narrow)] * 2)
    print("ring ok", flush=True)
    dist.destroy_process_group()
    os._exit(0)  # a Gloo thread that frees a tensor while Python shuts down aborts the process (pytorch/pytorch#190489)
