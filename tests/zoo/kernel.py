"""A correct tiled attention kernel in NumPy float32, cut into small steps so that a fault can change just one.

It works on one sequence at a time and on all of its heads at once. `i` holds the rows of a tile and `j` its keys; as on
a GPU, the last tile of keys is padded with zeros.
"""

from typing import NamedTuple

import numpy as np

F = np.float32
INF = F(np.inf)
FAR = 2**40


class State(NamedTuple):
    m: np.ndarray  # [H, rows, 1]
    total: np.ndarray  # [H, rows, 1]
    acc: np.ndarray  # [H, rows, Dv]


class Kernel:
    rows = 64
    tile = 64
    splits = 1
    going_back = False  # true during the backward pass

    def __init__(self, q, k, v, options):
        self.given = {"q": q, "k": k, "v": v}
        self.options = {name: x for name, x in options.items() if x is not None and x is not False}
        self.packed, self.paged = "cu_seqlens_q" in self.options, "page_table" in self.options
        self.dtype, self.hq, self.hkv, self.d, self.dv = q.dtype, q.shape[1], k.shape[1], q.shape[-1], v.shape[-1]
        self.storing = q.dtype  # the dtype of the result that is stored next
        self.batch = len(options["cu_seqlens_q"]) - 1 if self.packed else len(q)
        self.inputs = {name: self.load(name, x) for name, x in self.given.items()}

    def forward(self):
        out, lse = self.blank((*self.given["q"].shape[:-1], self.dv)), self.blank(self.given["q"].shape[:-1])
        for b in self.sequences():
            self.enter(b)
            for i in self.row_tiles():
                m, total, acc = self.add_sink(self.combine([self.walk(i, part) for part in self.parts(i)]))
                self.rows_of(out)[:, i] = self.finish(self.divide(acc, total))
                self.rows_of(lse)[:, i] = self.lse(m, total)[..., 0]
        return self.result(self.store(out), np.ascontiguousarray(lse.T) if self.packed else lse)

    # Finding one sequence in the inputs.

    def load(self, name, x):
        return x.astype(F)

    def blank(self, shape):
        return np.zeros(shape, F)

    def sequences(self):
        return range(self.batch)

    def enter(self, b):
        self.b = b
        self.q = self.rows_of(self.inputs["q"])
        self.k, self.v = (self.keys_of(self.inputs[name])[self.kv_heads()] for name in "kv")
        self.nq, self.nk = self.q.shape[1], self.k.shape[1]
        self.n = self.length()
        self.shift = self.offset()
        self.left, self.right = self.band()
        if self.paged:
            self.k[:, : self.freed()] = self.v[:, : self.freed()] = 0

    def span(self, side):
        return slice(*self.options[f"cu_seqlens_{side}"][self.b : self.b + 2])

    def rows_of(self, x):
        return x[self.span("q")].swapaxes(0, 1) if self.packed else x[self.b]

    def keys_of(self, x):
        if self.paged:
            size = x.shape[2]
            j = np.arange(self.options["page_table"].shape[1] * size)
            return x[self.page(j, size).clip(0, len(x) - 1), :, self.slot(j, size)].swapaxes(0, 1)
        return x[self.span("k")].swapaxes(0, 1) if self.packed else x[self.b]

    def page(self, j, size):
        return self.options["page_table"][self.b, j // size]

    def slot(self, j, size):
        return j % size

    def kv_heads(self):
        return np.arange(self.hq) // (self.hq // self.hkv)

    def length(self):
        return int(self.options["kv_lens"][self.b]) if "kv_lens" in self.options else self.nk

    def offset(self):
        return int(np.broadcast_to(self.options.get("q_offset", self.n - self.nq), self.batch)[self.b])

    def band(self):
        left, right = (FAR if x is None else x for x in self.options.get("window", (None, None)))
        return left, 0 if "causal" in self.options else right

    def freed(self):
        """How many keys lie in the pages before every query's window, which may hold anything."""
        size = self.given["k"].shape[2]
        return max(int(self.shift) - self.left, 0) // size * size

    # Which tiles are visited.

    def row_tiles(self):
        return [np.arange(start, min(start + self.rows, self.nq)) for start in range(0, self.nq, self.rows)]

    def first_key(self, i):
        return max(i[0] + self.shift - self.left, 0)

    def end_key(self, i):
        return min(i[-1] + self.shift + self.right + 1, self.n)

    def tiles(self, i):
        """The first key of each tile that these rows may see."""
        first, end = self.first_key(i), min(self.end_key(i), self.nk)
        return list(range(first // self.tile * self.tile, end, self.tile)) if first < end else []

    def parts(self, i):
        """The tiles of each split. The splits divide all of Nk, so some may be empty."""
        starts, size = self.tiles(i), -(-max(self.nk, 1) // self.splits)
        return [[start for start in starts if start // size == part] for part in range(self.splits)]

    def walk(self, i, starts):
        self.i, state = i, self.start(i)
        for start in starts:
            j = self.j = np.arange(start, start + self.tile)
            state = self.merge_block(self.scores(i, j), self.fetch(self.v, j), *state)
        return state

    def fetch(self, x, j):
        if j[-1] < self.n:
            return x[:, j[0] : j[-1] + 1]
        return np.where((j < self.n)[:, None], x[:, j.clip(0, self.nk - 1)], 0)

    # The scores of one tile, [H, rows, tile].

    def scores(self, i, j):
        return self.hide(self.modify(self.products(i, j), i, j), self.visible(i, j))

    def scale(self):
        return F(self.options.get("scale", self.d**-0.5))

    def dot(self, q, k):
        return q @ k.swapaxes(1, 2)

    def products(self, i, j):
        return self.dot(self.q[:, i], self.fetch(self.k, j)) * self.scale()

    def modify(self, s, i, j):
        s = self.cap(s) if "softcap" in self.options else s
        s = s - self.slopes() * self.distance(i, j) if "alibi_slopes" in self.options else s
        return s + self.bias(i, j) if "bias" in self.options else s

    def cap(self, s):
        return F(self.options["softcap"]) * self.tanh(s / F(self.options["softcap"]))

    def tanh(self, x):
        return np.tanh(x)

    def slopes(self):
        return np.broadcast_to(self.options["alibi_slopes"], (self.batch, self.hq))[self.b, :, None, None]

    def ahead(self, i, j):
        return j - (i[:, None] + self.shift)

    def distance(self, i, j):
        return np.abs(self.ahead(i, j)).astype(F)

    def plane(self, name):
        """This sequence's part of `mask`, `bias` or `block_mask`, with three axes of which some may have size 1."""
        x = self.options[name]
        x = x.reshape((1,) * (4 - x.ndim) + x.shape)
        return x[min(self.b, len(x) - 1)]

    def lookup(self, name, i, j):
        x = self.plane(name)
        return x[:, i.clip(0, x.shape[1] - 1)[:, None], j.clip(0, x.shape[2] - 1)]

    def bias(self, i, j):
        return self.lookup("bias", i, j).astype(F)

    def mask(self, i, j):
        return self.lookup("mask", i, j)

    def block_size(self):
        return self.options.get("block_size", (128, 128))

    def blocks(self, i, j):
        return self.lookup("block_mask", i // self.block_size()[0], j // self.block_size()[1])

    def exists(self, j):
        return j < self.n

    def in_band(self, i, j):
        ahead = self.ahead(i, j)
        return (ahead >= -self.left) & (ahead <= self.right)

    def visible(self, i, j):
        seen = self.exists(j) & self.in_band(i, j)
        seen = seen & self.mask(i, j) if "mask" in self.options else seen
        seen = seen & self.blocks(i, j) if "block_mask" in self.options else seen
        return seen & (self.bias(i, j) != -INF) if "bias" in self.options else seen

    def hide(self, s, seen):
        return np.where(seen, s, -INF)

    # The online softmax.

    def start(self, i):
        column = np.zeros((self.hq, len(i), 1), F)
        return State(column - INF, column, np.zeros((self.hq, len(i), self.dv), F))

    def new_max(self, m, scores):
        return np.maximum(m, scores.max(-1, keepdims=True))

    def base(self, m):
        """What is subtracted: -inf minus -inf would be NaN."""
        return np.where(m == -INF, 0, m)

    def exp(self, x):
        return np.exp(x)

    def weights(self, scores, m):
        return self.exp(scores - self.base(m))

    def round(self, x):
        return x.astype(self.dtype).astype(F)

    def correction(self, m, m_new):
        return self.exp(m - self.base(m_new))

    def add_to_total(self, total, correction, p):
        return total * correction + p.sum(-1, keepdims=True)

    def add_to_acc(self, acc, correction, p, values):
        return acc * correction + self.round(p) @ values

    def merge_block(self, scores, values, m, total, acc):
        m_new = self.new_max(m, scores)
        p, correction = self.weights(scores, m_new), self.correction(m, m_new)
        total = self.add_to_total(total, correction, p)
        return State(m_new, total, self.add_to_acc(acc, correction, self.thinned(p), values))

    def thinned(self, p):
        return p

    def combine(self, states):
        m, total, acc = map(np.stack, zip(*states, strict=True))
        share = self.share(m, m.max(0))
        return State(m.max(0), (share * total).sum(0), (share * acc).sum(0))

    def share(self, m_part, m):
        return np.exp(m_part - np.where(m == -INF, 0, m))

    def sinks(self):
        return self.options["sinks"][:, None, None]

    def add_sink(self, state):
        if "sinks" not in self.options:
            return state
        m = np.maximum(state.m, self.sinks())
        kept = np.exp(state.m - m)
        return State(m, state.total * kept + np.exp(self.sinks() - m), state.acc * kept)

    def divide(self, acc, total):
        return np.where(total == 0, 0, acc / total)

    def lse(self, m, total):
        return m + np.log(total)

    def finish(self, out):
        return out

    def store(self, x):
        return x.astype(self.storing)

    def result(self, out, lse):
        return out, lse
