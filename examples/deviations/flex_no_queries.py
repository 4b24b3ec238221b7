"""Compiled FlexAttention fails to compile when there are no queries, where SDPA gives an empty tensor."""

import torch
from torch.nn.attention.flex_attention import flex_attention

q, kv = (torch.ones(1, 1, n, 64, dtype=torch.bfloat16, device="cuda") for n in (0, 5))
print("expected:", list(torch.nn.functional.scaled_dot_product_attention(q, kv, kv).shape))
try:
    print("got:", list(torch.compile(flex_attention)(q, kv, kv).shape))
except Exception as error:
    print("got:", type(error).__name__)
