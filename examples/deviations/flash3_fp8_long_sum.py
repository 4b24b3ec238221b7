"""FlashAttention-3 never moves its FP8 sum over the keys to float32, so a long row of one sign loses much of it."""

import torch
from fa3_fwd_interface import flash_attn_func

q, k = (torch.zeros(1, n, 1, 64, device="cuda").to(torch.float8_e4m3fn) for n in (1, 65536))
v = torch.full(k.shape, 1.875, device="cuda").to(torch.float8_e4m3fn)
print("expected:", 1.875)
print("got:", flash_attn_func(q, k, v, num_splits=1).max().item())
