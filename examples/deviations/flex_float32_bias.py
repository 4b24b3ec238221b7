"""Compiled FlexAttention can run out of shared memory on a float32 bias beside bfloat16 inputs."""

import torch
from torch.nn.attention.flex_attention import flex_attention

q, k, v = (torch.ones(1, 1, n, 64, dtype=torch.bfloat16, device="cuda") for n in (256, 256, 256))
bias = torch.zeros(256, 256, device="cuda")
print("expected:", 1.0)
try:
    out = torch.compile(flex_attention)(q, k, v, lambda score, b, h, i, j: score + bias[i, j])
    print("got:", out.max().item())
except Exception as error:
    print("got:", str(error).splitlines()[0])
