"""Small emulations of the ways in which a kernel may treat scales, FP8, indices and dropout.

They take one head of one sequence, and share no code with the reference but the mask of dropout.
"""

from dataclasses import dataclass, replace

import numpy as np

from tilewise.reference import dropout_mask
from tilewise.reference.contract.call import Call
from tilewise.reference.contract.formats import ALL_DTYPES, FP8, round_to

F = np.float32


def rounded(x, dtype):
    return round_to(x, ALL_DTYPES[dtype]).astype(F)


def quantised(call, dtype, grain, power_of_two=False, names="kv"):
    """The call with these tensors as codes, and one scale for each `tensor`, `token` or `group` of 16 values."""
    tensors, scales = {}, {}
    for name in names:
        x = getattr(call, name).astype(F)
        groups = np.abs(x).reshape(*x.shape[:3], -1, 16 if grain == "group" else x.shape[3]).max(-1)
        most = groups.max(keepdims=True) if grain == "tensor" else groups
        scale = np.where(most == 0, 1, most) / F({FP8: 448, "int8": 127}.get(dtype, 3))
        scales[f"{name}_scale"] = scale = np.exp2(np.ceil(np.log2(scale))) if power_of_two else scale
        tensors[name] = round_to(x / scale.repeat(x.shape[3] // scale.shape[3], -1), ALL_DTYPES[dtype])
    return Call(**vars(call) | tensors | {"options": {**call.options, **scales}})


def fp8_product(a, b, acc):
    """`acc + a @ b` on Hopper's FP8 tensor core. It cuts 32 products and `acc` off 13 bits below the largest."""
    acc = np.broadcast_to(F(acc), (len(a), b.shape[1]))
    for first in range(0, a.shape[-1], 32):
        terms = np.concatenate([acc[None], a.T[first : first + 32, :, None] * b[first : first + 32, None]])
        step = np.ldexp(F(1), np.maximum(np.frexp(np.abs(terms).max(0))[1] - 14, -126))
        total = np.trunc(terms / step).sum(0) * step
        acc = (total.view(np.uint32) & np.uint32(0xFFFFFC00)).view(F)
    return acc


@dataclass(frozen=True)
class Design:
    scales: str = "fold"  # into scores and weights; or dequantise "once", or "twice" with a rounded scale; or "into q"
    tile: int = 128
    lazy: float = 0.0  # how far the maximum may rise before it is followed
    splits: int = 1
    rounded_total: bool = False
    rescale: str = "before"  # dropout's, relative to the rounding of the weights; or "after", or on the "output"
    sorts_indices: bool = False
    gain: float = 256.0  # of FP8 weights
    span: int = 256  # keys that are summed on the FP8 tensor core

    def operands(self, call):
        """For each of q, k and v: what enters the products, and the scale for each row that is left to apply."""
        dtype, found = call.q.dtype.name, {}
        for name in "qkv":
            x = getattr(call, name)[0, 0].astype(F)
            scale = np.atleast_1d(F(call.options.get(f"{name}_scale", 1)))
            scale = np.broadcast_to(scale.repeat(x.shape[1] // scale.shape[-1], -1), (1, 1, *x.shape))[0, 0]
            if dtype != FP8 and (self.scales in ("once", "twice") or np.ptp(scale, axis=1).any()):
                x, scale = (
                    rounded(x * (rounded(scale, dtype) if self.scales == "twice" else scale), dtype),
                    scale * 0 + 1,
                )
            found[name] = x, scale[:, :1]
        (q, of_q), (k, of_k) = found["q"], found["k"]
        if self.scales == "into q" and dtype != FP8 and not np.ptp(of_k):
            found |= {"q": (rounded(q * of_k[0], dtype), of_q), "k": (k, of_k * 0 + 1)}
        return found.values()

    def scores(self, call):
        ((q, of_q), (k, of_k), (v, of_v)), o = self.operands(call), call.options
        product = (lambda a, b: fp8_product(a, b, F(0))) if call.q.dtype.name == FP8 else np.matmul
        s = product(q, k.T) * of_k.T
        s = s * of_q
        if "qv" in o:
            (qv, of_qv), *_ = replace(self, scales=self.scales.replace("into q", "fold")).operands(
                replace(call, q=o["qv"])
            )
            s = s + product(qv, v.T) * of_v.T * of_qv
        s = s * F(o.get("scale", call.score_width**-0.5))
        s = F(o["softcap"]) * np.tanh(s / F(o["softcap"])) if "softcap" in o else s
        ahead = np.arange(len(k)) - np.arange(len(k) - len(q), len(k))[:, None]
        s = s - o.get("alibi_slopes", F(0)) * np.abs(ahead).astype(F) + o.get("bias", F(0))
        return np.where(ahead > 0, F(-np.inf), s) if o.get("causal") else s

    def kept(self, call):
        shape, o = (1, 1, call.q.shape[2], call.k.shape[2]), call.options
        return dropout_mask(shape, o.get("dropout", 0), o.get("dropout_seed", 0))[0, 0], 1 / (
            1 - F(o.get("dropout", 0))
        )

    def __call__(self, call):
        """Return `out` and `lse`."""
        s, (keep, rescale), (*_, (v, of_v)) = self.scores(call), self.kept(call), self.operands(call)
        if "key_indices" in call.options:
            lists = call.options["key_indices"][0, 0]
            lists = [(i, keys[keys >= 0]) for i, keys in enumerate(np.sort(lists) if self.sorts_indices else lists)]
            rows = [self.attend(call, s[[i]][:, j], keep[[i]][:, j], rescale, v[j], of_v[j]) for i, j in lists]
            out, lse = map(np.concatenate, zip(*rows, strict=True))
        else:
            out, lse = self.attend(call, s, keep, rescale, v, of_v)
        return {"out": round_to(out, call.formats.out.dtype)[None, None], "lse": lse[None, None, :, 0]}

    def attend(self, call, s, keep, rescale, v, of_v):
        cuts = np.array_split(np.arange(len(v)), self.splits)
        parts = [self.part(call, s[:, j], keep[:, j], rescale, v[j], of_v[j]) for j in cuts if len(j)]
        if self.splits > 1:
            stored = "bfloat16" if call.q.dtype.name == FP8 else call.q.dtype.name
            parts = [(rounded(out, stored), lse) for out, lse in parts]
        lse = np.logaddexp.reduce(
            [np.float64(lse) for _, lse in parts] + [np.full((len(s), 1), call.options.get("sinks", [-np.inf])[0])]
        ).astype(F)
        return sum(out * np.exp(own - lse) for out, own in parts), lse

    def part(self, call, s, keep, rescale, v, of_v):
        dtype = call.q.dtype.name
        gain, unit = (F(self.gain), np.abs(of_v).max()) if dtype == FP8 else (F(1), F(1))
        rescaling = "output" if dtype == FP8 else self.rescale
        m, total = np.full((len(s), 1), F(-1e30)), np.zeros((len(s), 1), F)
        acc, recent = np.zeros((2, len(s), v.shape[1]), F)
        for first in range(0, len(v), self.tile):
            j = slice(first, first + self.tile)
            top = s[:, j].max(1, keepdims=True)
            m, old = np.where(top > m + F(self.lazy), top, m), m
            p, shrink = np.exp(s[:, j] - m) * gain, np.exp(old - m)
            total = total * shrink + (rounded(p, dtype) if self.rounded_total else p).sum(1, keepdims=True)
            p = rounded(p * keep[:, j] * (of_v[j].T / unit) * (rescale if rescaling == "before" else 1), dtype)
            p = rounded(p * rescale, dtype) if rescaling == "after" else p
            recent = fp8_product(p, v[j], recent * shrink) if dtype == FP8 else recent * shrink + p @ v[j]
            acc = acc * shrink
            if (first + self.tile) % self.span == 0:
                acc, recent = acc + recent, recent * 0
        with np.errstate(divide="ignore"):
            out = (acc + recent) / np.where(total == 0, 1, total) * unit * (rescale if rescaling == "output" else 1)
            return out, m + np.log(total / gain)

    def backward(self, call):
        """Return the gradients of q, k and v. The call has no softcap."""
        dtype, ((q, of_q), (k, of_k), (v, of_v)) = call.q.dtype.name, self.operands(call)
        if self.scales == "into q":
            (q, of_q), (k, of_k), _ = Design().operands(call)
        (out, lse), (keep, rescale) = (x[0, 0].astype(F) for x in self(call).values()), self.kept(call)
        p, dout = np.exp(self.scores(call) - lse[:, None]), call.dout[0, 0].astype(F)
        excess = rounded(dout, dtype) @ v.T * of_v.T * keep * rescale - (dout * out).sum(1, keepdims=True)
        ds, scale = p * excess, F(call.options.get("scale", q.shape[1] ** -0.5))
        weights = rounded((rounded(p, dtype) if self.rescale == "after" else p) * keep * rescale, dtype)
        exact = (
            rounded(ds * of_k.T, dtype) @ k * scale,
            rounded(ds * of_q, dtype).T @ q * scale,
            weights.T @ rounded(dout, dtype),
        )
        found = {}
        for name, x in zip("qkv", exact, strict=True):
            own, stored = np.atleast_1d(F(call.options.get(f"{name}_scale", 1))), getattr(call, name).dtype
            if self.scales == "twice":
                x, own = rounded(x, dtype), rounded(own, dtype)
            found[f"d{name}"] = round_to(x[None, None] * own.repeat(x.shape[1] // own.shape[-1], -1), stored)
        return found


RIGHT = [
    Design(),
    Design("once", tile=16, rescale="after", sorts_indices=True),
    Design("twice", lazy=0.5, rescale="output", rounded_total=True),
    Design("into q", tile=64, splits=8, sorts_indices=True),
]
