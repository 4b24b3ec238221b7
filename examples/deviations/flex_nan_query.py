"""Compiled FlexAttention's `lse` is -inf for a NaN query among a few, as if its row were empty."""

import torch
from torch.nn.attention.flex_attention import AuxRequest, flex_attention

ones = torch.ones(1, 1, 1, 64, dtype=torch.bfloat16, device="cuda")
_, aux = torch.compile(flex_attention)(ones * torch.nan, ones, ones, return_aux=AuxRequest(lse=True))
print("expected:", torch.nan)
print("got:", aux.lse.item())
