"""Backward calls on a GPU, held to the golden gradients. They are given the golden `out` and `lse`, rounded."""

import ml_dtypes
import numpy as np

import tilewise
from support.gpu import needs
from tilewise import _native
from tilewise.reference.budget.expect import expect
from tilewise.reference.budget.verdict import judge
from tilewise.reference.contract.call import Call

DEVICE = "cuda"
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
B, HQ, HKV, NQ, NK = 2, 4, 2, 150, 270
LOWEST = np.finfo(np.float32).min


def on_gpu(x):
    from tilewise.torch.tensors import from_numpy

    return from_numpy(x).to(DEVICE) if isinstance(x, np.ndarray) else x


class Inputs:
    """Random tensors, which a scenario may change before they become a Call."""

    def __init__(self, dtype, d, dv=None, *, nq=NQ, nk=NK, batch=B, heads=(HQ, HKV), lengths=None):
        self.rng, self.dtype, self.options, self.cu = np.random.default_rng(7), DTYPES[dtype], {}, [None, None]
        self.nq, self.nk, self.kv_dtype = nq, nk, self.dtype
        queries, keys = (batch, heads[0], nq), (batch, heads[1], nk)
        rows = queries
        if lengths:
            self.cu = [np.cumsum([0, *side]).astype(np.int32) for side in lengths]
            queries, keys, rows = (self.cu[0][-1], heads[0]), (self.cu[1][-1], heads[1]), (heads[0], self.cu[0][-1])
        self.q, self.k = self.normal(*queries, d), self.normal(*keys, d)
        self.v, self.dout, self.dlse = self.normal(*keys, dv or d), self.normal(*queries, dv or d), self.normal(*rows)

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def flags(self, share, *shape):
        return self.rng.random(shape) < share

    def set(self, **options):
        self.options |= options
        return self

    def call(self):
        q, k, v = self.q.astype(self.dtype), self.k.astype(self.kv_dtype), self.v.astype(self.kv_dtype)
        dout = self.dout.astype(self.options.get("out_dtype", self.dtype))
        return Call(q, k, v, self.options, *self.cu, dout, self.dlse)


def garbage_past_kv_lens(x, lengths=(131, 0)):
    for b, length in enumerate(lengths):
        x.k[b, :, length:] = x.v[b, :, length:] = np.nan
    return x.set(kv_lens=np.array(lengths))


def garbage_mask_and_bias(x, lengths=(131, 0)):
    bias = x.normal(B, 1, x.nq, x.nk)
    bias[0, ..., lengths[0] :] = bias[1] = np.nan
    return garbage_past_kv_lens(x, lengths).set(bias=bias, mask=x.flags(0.8, x.nq, x.nk))


def very_negative_scores(x):
    x.q[..., 0], x.k[..., 0] = 30, -4 * x.q.shape[-1] ** 0.5
    return x


def huge_scores(x):
    x.q *= 100 if x.dtype == np.float16 else 2**17
    x.k *= 100 if x.dtype == np.float16 else 2**17
    x.dout /= 64
    return x.set(causal=True)


def hidden_overflow(x):
    x.k[:, :, -1] = x.v[:, :, -1] = ml_dtypes.finfo(x.dtype).max
    return x.set(causal=True, q_offset=NK - NQ - 1)


def lowest_bias(x):
    bias = np.where(x.flags(0.5, 1, HQ, NQ, NK), LOWEST, -np.inf).astype(np.float32)
    bias[:, :, 5:, 7], bias[:, :, 0] = 0, -np.inf
    return x.set(bias=bias)


def everything(x):
    changes = {"softcap": 3.0, "alibi_slopes": abs(x.normal(B, HQ)) / 16, "bias": x.normal(HQ, NQ, NK)}
    hiding = {"mask": x.flags(0.9, B, 1, NQ, NK), "block_mask": x.flags(0.8, 4, 6), "block_size": (48, 50)}
    return x.set(window=(150, 20), kv_lens=np.array([260, 77]), sinks=x.normal(HQ), **changes, **hiding)


def with_bias(*shape, wide=True):
    """NQ and NK stand for the lengths of the inputs."""

    def scenario(x):
        bias = x.normal(*({NQ: x.nq, NK: x.nk}.get(size, size) for size in shape))
        return x.set(bias=bias.astype(np.float32 if wide else x.dtype), causal=True)

    return scenario


def key_padding(x):
    return np.arange(x.nk) < np.array([x.nk - 3, x.nk // 3]).reshape(B, 1, 1, 1)


def padded_causal(x):
    """It has empty, full and mixed tiles. Keys are padded on the left, so the first rows see nothing."""
    return key_padding(x)[..., ::-1] & np.tri(x.nq, x.nk, x.nk - x.nq, bool)


def additive(x, mask, hidden):
    return np.where(mask, 0, hidden).astype(x.dtype)


def overflow_behind(name):
    def scenario(x):
        x.k[:, :, 9] = x.v[:, :, 9] = ml_dtypes.finfo(x.dtype).max
        mask = np.tile(np.arange(x.nk) != 9, (x.nq, 1))
        return x.set(**{name: mask if name == "mask" else additive(x, mask, -np.inf)})

    return scenario


# What cuda:sm90 takes too.
PLAIN = {
    "full": lambda x: x,
    "causal": lambda x: x.set(causal=True),
    "empty-rows": lambda x: x.set(causal=True, q_offset=np.array([-140, 0])),
    "window": lambda x: x.set(window=(70, 9)),
    "sinks": lambda x: x.set(sinks=x.normal(HQ) + 4, causal=True, q_offset=-20),
    "garbage": garbage_past_kv_lens,
    "blocks": lambda x: x.set(block_mask=x.flags(0.5, B, HQ, 2, 3)),
    "zero-scale": lambda x: x.set(scale=0.0, causal=True),
    "negative-scale": lambda x: x.set(scale=-0.2, causal=True),
    "very-negative-scores": very_negative_scores,
    "huge-scores": huge_scores,
    "hidden-overflow": hidden_overflow,
    "softcap": lambda x: x.set(softcap=1.5, causal=True),
    "alibi": lambda x: x.set(alibi_slopes=abs(x.normal(HQ)) / 16),
}
# What its fused kernel takes.
DENSE = {
    "mask": lambda x: x.set(mask=x.flags(0.02, B, HQ, x.nq, x.nk)),
    "key-padding": lambda x: x.set(mask=key_padding(x), scale=-0.1),
    "padded-causal": lambda x: x.set(mask=padded_causal(x)),
    "padded-by-infinity": lambda x: x.set(bias=additive(x, padded_causal(x), -np.inf)),
    "padded-by-lowest": lambda x: x.set(bias=additive(x, padded_causal(x), ml_dtypes.finfo(x.dtype).min)),
    "padding-and-bias": lambda x: with_bias(HQ, NQ, NK, wide=False)(x).set(mask=key_padding(x), softcap=4.0),
    "masked-overflow": overflow_behind("mask"),
    "biased-overflow": overflow_behind("bias"),
    "bias": with_bias(B, HQ, NQ, NK),
    "bias-shared": with_bias(NQ, NK, wide=False),
    "bias-per-sequence": with_bias(B, 1, NQ, NK),
    "garbage-bias": garbage_mask_and_bias,
}
GENERAL = {
    "small-blocks": lambda x: x.set(block_mask=x.flags(0.5, 2, 3), block_size=(96, 100)),
    "bias-per-key": with_bias(B, 1, 1, NK, wide=False),
    "bias-per-query": with_bias(HQ, NQ, 1),
    "bias-scalar": with_bias(1, 1),
    "lowest-bias": lowest_bias,
    "everything": everything,
}
KERNELS = {  # path, dtype, deterministic
    "f32": ("cuda:f32", "float32", False),
    "sm80-f16": ("cuda:sm80", "float16", False),
    "sm80-bf16": ("cuda:sm80", "bfloat16", False),
    "sm90-f16": ("cuda:sm90", "float16", False),
    "sm90-bf16": ("cuda:sm90", "bfloat16", False),
    "sm90-bf16-deterministic": ("cuda:sm90", "bfloat16", True),
}
GENERAL_KERNELS = [name for name in KERNELS if "sm90" not in name]


def run(call, expected, path, deterministic=False, arrange=lambda x: x):
    out, lse = expected["out"].want.astype(call.dout.dtype), expected["lse"].want.astype(np.float32)
    tensors = [arrange(on_gpu(x)) for x in (call.dout, call.q, call.k, call.v, out)]
    options = {"dlse": call.dlse, "cu_seqlens_q": call.cu_seqlens_q, "cu_seqlens_k": call.cu_seqlens_k, **call.options}
    options = {name: on_gpu(x) for name, x in options.items()}
    with _native.poisoned_outputs():
        return tilewise.attention_backward(*tensors, on_gpu(lse), deterministic=deterministic, backend=path, **options)


def check(kernel, scenario, d, dv=None, *, statistical=False, arrange=lambda x: x, **shape):
    path, dtype, deterministic = KERNELS[kernel]
    needs(path)
    call = scenario(Inputs(dtype, d, dv, **shape)).call()
    expected = expect(call)
    gradients = run(call, expected, path, deterministic, arrange)._asdict()
    verdicts = {name: judge(x.float().cpu().numpy(), expected[name]) for name, x in gradients.items() if x is not None}
    assert verdicts.keys() == expected.keys() - {"out", "lse"}
    assert not {name: verdict for name, verdict in verdicts.items() if not verdict.passes(statistical)}
