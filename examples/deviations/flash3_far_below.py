"""FlashAttention-3 gives zeros or NaN for a row whose scores all lie near -10^25, though float32 holds them."""

import torch
from fa3_fwd_interface import flash_attn_func

q = torch.full((1, 4, 1, 64), 1.5 * 2.0**40, dtype=torch.bfloat16, device="cuda")
v = torch.ones(1, 4, 1, 512, dtype=torch.bfloat16, device="cuda")
print("expected:", 1.0)
print("got:", flash_attn_func(q, -q, v, qv=0 * v).max().item())
