"""Compiled FlexAttention loses a row whose whole bias is the most negative float, as if it were empty."""

import torch
from torch.nn.attention.flex_attention import flex_attention

ones, lowest = torch.ones(1, 1, 1, 64, dtype=torch.bfloat16, device="cuda"), torch.finfo(torch.float32).min
print("expected:", 1.0)
print("got:", torch.compile(flex_attention)(ones, ones, ones, lambda score, b, h, i, j: score + lowest).max().item())
