"""Compiled FlexAttention runs out of shared memory when it trains with D = 128 and Dv = 192."""

import torch
from torch.nn.attention.flex_attention import flex_attention

shapes = (1, 2, 35, 128), (1, 2, 70, 128), (1, 2, 70, 192)
q, k, v = (torch.ones(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True) for shape in shapes)
print("expected:", 0.5)
try:
    torch.compile(flex_attention)(q, k, v).sum().backward()
    print("got:", v.grad.max().item())
except Exception as error:
    print("got:", str(error).splitlines()[0])
