"""Shapes that are taken from real work: the calls that models make, and the batches that a server forms."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterable
from dataclasses import replace

from tilewise.bench.shapes import Batch, Shape

_model = functools.partial(Shape, "bfloat16", view=True)

_TRAINED = [
    _model(8, 32, 2048, 128, dense="padded causal", name="Llama"),
    _model(32, 12, 512, 64, dense="key padding", name="BERT"),
    _model(16, 16, 1024, 64, dense="bias", name="T5"),
    _model(2048, 4, 49, 32, dense="bias", name="Swin"),
    _model(128, 12, 197, 64, name="ViT"),
    _model(256, 12, 128, 64, name="short"),
    _model(8, 8, 77, 40, queries=4096, name="cross"),
    _model(1, 12, 32760, 128, name="video"),
]
FORWARD = [*_TRAINED, _model(16, 32, 4096, 128, queries=1, group=4, dense="key padding", name="decoding")]
TRAINING = [*_TRAINED, *(replace(shape, dense="learned bias") for shape in _TRAINED if shape.dense == "bias")]
TINY = [Shape("bfloat16", 1, 8, 256, 64)]  # nearly all of an eager call's time is the host's


def on_cpu(dtype: str) -> list[Shape]:
    return [
        Shape(dtype, 1, 8, 2048, 128, causal=True, name="prefill"),
        Shape(dtype, 1, 6, 1500, 64, name="Whisper"),
        Shape(dtype, 16, 12, 128, 64, dense="key padding", name="BERT"),
        Shape(dtype, 64, 12, 32, 32, name="MiniLM"),
        Shape(dtype, 8, 12, 197, 64, name="ViT"),
        Shape(dtype, 256, 3, 49, 32, dense="bias", name="Swin"),
        Shape(dtype, 2, 8, 512, 64, dense="bias", name="T5"),
        Shape(dtype, 1, 8, 77, 40, queries=4096, name="cross"),
        Shape(dtype, 1, 12, 512, 64, queries=1, name="short decoding"),
        Shape(dtype, 1, 16, 4096, 128, queries=1, name="decoding"),
    ]


def variants_on_cpu(dtype: str) -> list[Shape]:
    deepseek = Shape(dtype, 4, 16, 4096, 64, queries=1, group=16, latent=512, name="latent decoding")
    return [
        deepseek,
        replace(deepseek, batch=1, heads=128, group=128),
        replace(deepseek, batch=1, heads=128, group=128, n=16384, queries=8, indices=2048, name="top-k"),
        Shape(dtype, 1, 4, 1024, 512, causal=True, name="wide heads"),
        Shape(dtype, 1, 4, 4096, 64, documents=16, name="packed"),
    ]


def _latent(batch: int, heads: int, queries: int, n: int) -> Shape:
    return Shape("bfloat16", batch, heads, n, 64, queries > 1, queries, group=heads, view=True, latent=512)


LATENT = [
    *(_latent(128, heads, 1, 4096) for heads in (16, 64, 128)),
    _latent(128, 128, 2, 4096),
    _latent(8, 16, 1, 32768),
    _latent(1, 128, 1, 65536),
]
EXPANDED = [  # a latent model's prefill, on keys and values that it has projected for each head
    _model(batch, heads, n, 192, causal, values=128)
    for batch, heads, n, causal in (
        (1, 128, 4096, True),
        (16, 16, 1024, True),
        (1, 16, 16384, True),
        (4, 16, 4096, False),
    )
]
TOP_K = [
    replace(_latent(*sizes), causal=False, indices=2048)
    for sizes in ((1, 128, 2048, 8192), (1, 128, 2048, 65536), (1, 64, 2048, 8192), (128, 128, 1, 16384))
]
WIDE = [
    Shape("bfloat16", 2, 8, 8192, 512, causal=True),
    Shape("bfloat16", 2, 8, 4096, 512),
    Shape("bfloat16", 4, 8, 2048, 512, causal=True, group=4, view=True, name="Gemma 4"),
    Shape("bfloat16", 2, 8, 4096, 320, causal=True),
]
DOCUMENTS = [
    _model(1, 32, 16384, 128, group=4, documents=16),
    _model(4, 32, 4096, 64, group=4, documents=16),
    _model(1, 16, 32768, 128, documents=6),
]


def packed(label: str, lengths: Iterable[tuple[int, int]], heads: int = 32, d: int = 128) -> Batch:
    """A causal batch with groups of four heads, from the queries and keys of each sequence."""
    return Batch(label, tuple(Shape("bfloat16", 1, heads, nk, d, True, nq, group=4) for nq, nk in lengths))


def serving() -> list[Batch]:
    draw = random.Random(0)

    def up_to(most: int, count: int) -> list[int]:
        return [draw.randint(16, most) for _ in range(count)]

    return [
        packed("a chunk and 63 decodes", [(2048, 6000), *((1, n) for n in up_to(8000, 63))]),
        packed("64 decodes", [(1, n) for n in up_to(8000, 64)]),
        packed("a long decode and 31 short ones", [(1, n) for n in (100_000, *up_to(1000, 31))]),
        packed("32 speculative steps", [(4, n) for n in up_to(8000, 32)]),
        packed("32 prompts", [(n, n) for n in up_to(1500, 32)]),
    ]
