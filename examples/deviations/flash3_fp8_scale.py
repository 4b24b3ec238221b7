"""FlashAttention-3 gives NaN or zeros for an FP8 descale of zero or below, when a tile is not full."""

import torch
from fa3_fwd_interface import flash_attn_func

ones = torch.ones(1, 4, 1, 64, device="cuda").to(torch.float8_e4m3fn)
descales = [torch.full((1, 1), descale, device="cuda") for descale in (0.0, -1.0)]
print("expected:", [1.0, 1.0])
print("got:", [flash_attn_func(ones, ones, ones, k_descale=descale).max().item() for descale in descales])
