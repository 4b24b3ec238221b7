"""The masks of Transformers become lengths and ranges that say the same, without a tensor of queries by keys."""

import inspect

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from torch._dynamo.backends.common import aot_autograd  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from transformers import masking_utils  # noqa: E402

import tilewise.transformers  # noqa: E402, F401
from tilewise.transformers import forward, masks  # noqa: E402

KINDS = {
    "causal": masking_utils.create_causal_mask,
    "window": masking_utils.create_sliding_window_causal_mask,
    "chunks": masking_utils.create_chunked_causal_mask,
    "full": masking_utils.create_bidirectional_mask,
    "band": masking_utils.create_bidirectional_sliding_window_mask,
}
TAKES = {kind: set(inspect.signature(function).parameters) for kind, function in KINDS.items()}
CACHE = "cache" if "cache" in TAKES["causal"] else "past_key_values"  # its name in older releases
needs_blocks = pytest.mark.skipif("block_sequence_ids" not in TAKES["causal"], reason="an older Transformers")
PADDINGS = {"left": [0, 1, 2, 3], "right": [-1, -2, -3, -4, -5], "holes": [0, 3, 4, 5, 6, -1], "all": slice(None)}
BATCHES = ["plain", "packed", *PADDINGS]


def config(name):
    found = transformers.LlamaConfig(num_hidden_layers=1, attn_implementation=name)
    found.sliding_window, found.attention_chunk_size = 3, 4
    return found


CONFIGS = {name: config(name) for name in ("tilewise", "eager")}


def description(batch, length):
    if batch == "packed":
        return {"attention_mask": None, "position_ids": torch.arange(length) % torch.tensor([[5], [length - 2]])}
    real = torch.ones(2, length, dtype=torch.long)
    real[1, PADDINGS.get(batch, [])] = 0
    return {"attention_mask": real}


def ours(q, k, v, mask):
    return forward.attention_forward(None, q, k, v, mask)[0]


def eager(q, k, v, mask):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return ((q @ k.mT / 2 + (0 if mask is None else mask)).softmax(-1) @ v).transpose(1, 2)


def mask_of(name, kind, embeds, described, cache=None):
    if "position_ids" not in TAKES[kind]:  # the bidirectional masks of older releases know no packing
        described = {key: value for key, value in described.items() if key != "position_ids"}
    return KINDS[kind](CONFIGS[name], embeds, **{CACHE: cache}, **described)


def attend(name, kind, described, q, k, v, cache=None):
    mask = mask_of(name, kind, q[:, 0], described, cache)
    if cache is not None:
        k, v = cache.update(k, v, 0)
    return (ours if name == "tilewise" else eager)(q, k, v, mask)


def qkv(length):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(2, heads, length, 4, generator=random) for heads in (4, 2, 2)]


class Watch(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.largest = max(self.largest, 0, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x)))
        return result


@pytest.fixture(params=["reading", "not reading"])
def route(request, monkeypatch):
    """As in an eager call, and as while a CUDA graph is captured."""
    if request.param == "not reading":
        monkeypatch.setattr(masks, "is_tracing", lambda _: True)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_pattern_matches_eager_at_padded_positions_too(kind, batch, route):
    got, want = (attend(name, kind, description(batch, 13), *qkv(13)) for name in CONFIGS)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("kind", KINDS)
def test_memory_is_linear(kind, batch):
    inputs = description(batch, 200), *qkv(200)
    with Watch() as watch:
        attend("tilewise", kind, *inputs)
    assert 0 < watch.largest <= inputs[1].numel()


@pytest.mark.parametrize(
    ("batch", "options"),
    [("plain", []), ("right", ["kv_lens"]), ("left", ["key_ranges"]), ("holes", ["kv_lens", "key_ranges", "mask"])],
)
def test_padding_costs_only_the_options_that_it_needs(batch, options):
    mask = mask_of("tilewise", "full", torch.ones(2, 13, 0), description(batch, 13))
    assert set(masks.visibility_of(mask, 2, 13, 13).options) == set(options)


@pytest.mark.parametrize(("kind", "batch"), [("chunks", "plain"), ("causal", "packed"), ("window", "packed")])
@pytest.mark.parametrize("given", [None, [0, 100, 400, 800]])
def test_given_sequences_combine_with_the_masks_own_and_form_no_mask(kind, batch, given, monkeypatch):
    described, inputs = description(batch, 400), [x.requires_grad_() for x in qkv(400)]
    if batch == "packed":
        described["position_ids"] = torch.arange(400) % torch.tensor([[150], [399]])
    for each in CONFIGS.values():
        monkeypatch.setattr(each, "attention_chunk_size", 150)
    made, wanted = (mask_of(name, kind, inputs[0][:, 0], described) for name in CONFIGS)
    starts = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), given and torch.tensor(given, dtype=torch.int32))
    if given:
        wanted[0, :, 100:, :100] = torch.finfo().min
    with Watch() as watch:
        got = forward.attention_forward(None, *inputs, made, **starts)[0]
    assert watch.largest <= inputs[0].numel() and "mask" not in made.tilewise_says[1].options
    results = [(out, torch.autograd.grad(out.sin().sum(), inputs)) for out in (got, eager(*inputs, wanted))]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


class Reads(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("tolist", "item", "nonzero", "__bool__", "__int__", "__index__", "numpy")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("batch", ["plain", *PADDINGS])
def test_a_padding_mask_is_read_once_and_again_if_it_has_padding(batch):
    with Reads() as reads:
        mask_of("tilewise", "window", torch.ones(2, 13, 0), REAL[batch])
    assert reads.count == (1 if batch == "plain" else 2)


def test_a_row_of_a_static_cache_stops_at_its_last_visible_key():
    row = torch.tensor([[1, 0, 1, 0, 1, 1], [0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1]]) * torch.finfo().min
    assert masks.visibility_of(row[:, None, None], 3, 1, 6).options["kv_lens"].tolist() == [4, 6, 6]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("batch", ["plain", "left", "holes"])
@pytest.mark.parametrize("kind", ["causal", "window", "chunks"])
def test_steps_on_a_cache_match_eager(kind, batch, static, route):
    def steps(name):
        layout = transformers.LlamaConfig(num_hidden_layers=1, sliding_window=None if kind == "causal" else 4)
        cache = transformers.StaticCache(layout, 20) if static else transformers.DynamicCache(config=layout)
        real = description(batch, 13)["attention_mask"]
        for start, stop in ((0, 2), (2, 3), (3, 8), (8, 9), (9, 12), (12, 13)):
            yield attend(name, kind, {"attention_mask": real[:, :stop]}, *(x[:, :, start:stop] for x in qkv(13)), cache)

    torch.testing.assert_close(*(list(steps(name)) for name in CONFIGS))


@pytest.mark.parametrize("kind", ["window", "chunks", "band"])  # the other two are parts of these
def test_the_compiler_follows_every_pattern_and_forms_no_mask(kind):
    def both(name, *inputs):
        return [attend(name, kind, described, *inputs) for described in descriptions]

    def forward_graph(graph, _):
        graph.graph.eliminate_dead_code()
        sizes.extend(x.numel() for node in graph.graph.nodes if torch.is_tensor(x := node.meta.get("val")))
        return graph

    descriptions, sizes, inputs = [description(batch, 50) for batch in ("holes", "packed")], [], qkv(50)
    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=forward_graph)
    got = torch.compile(both, fullgraph=True, backend=backend)("tilewise", *inputs)
    torch.testing.assert_close(got, both("eager", *inputs))
    assert max(sizes) == inputs[0].numel()


@pytest.mark.parametrize("kind", KINDS)
def test_fake_tensors_show_that_nothing_is_read_back(kind):
    with FakeTensorMode() as mode:
        for batch in ("packed", "holes"):
            described = {name: x if x is None else mode.from_tensor(x) for name, x in REAL[batch].items()}
            assert attend("tilewise", kind, described, *torch.empty(3, 2, 2, 13, 4)).shape == (2, 13, 2, 4)


REAL = {batch: description(batch, 13) for batch in BATCHES}


@pytest.mark.parametrize(
    "more",
    [
        {"or_mask_function": lambda b, h, q, k: k < 5},
        {"and_mask_function": lambda b, h, q, k: (q + k) % 3 > 0},
        pytest.param(
            {"block_sequence_ids": torch.tensor([[-1, 0, 0, 0, -1, 1, 1, -1, 0, 0, -1, -1, -1]] * 2)},
            marks=needs_blocks,
        ),
    ],
    ids=lambda more: next(iter(more)),
)
@pytest.mark.parametrize("batch", ["plain", "left"])
def test_any_other_mask_is_formed(batch, more):
    torch.testing.assert_close(*(attend(name, "causal", REAL[batch] | more, *qkv(13)) for name in CONFIGS))


@needs_blocks
def test_the_compiler_forms_a_mask_that_has_no_pattern():
    inputs = "causal", REAL["left"] | {"block_sequence_ids": torch.arange(13).expand(2, -1) // 3}, *qkv(13)
    torch.compiler.reset()
    got = torch.compile(attend, fullgraph=True, backend="eager")("tilewise", *inputs)
    torch.testing.assert_close(got, attend("eager", *inputs))


def test_a_mask_that_is_made_for_one_query_serves_many():
    q, k, v = qkv(13)
    made = (mask_of(name, "full", q[:, 0, :1], REAL["holes"]) for name in CONFIGS)
    torch.testing.assert_close(ours(q, k, v, next(made)), eager(q, k, v, next(made)))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_edit_in_place_is_honoured(compiled):
    def edited(name, function, q, k, v):
        mask = mask_of(name, "causal", q[:, 0], REAL["right"])
        mask[:, :, :5, :5] = 0
        return function(q, k, v, mask)

    torch.compiler.reset()
    run = torch.compile(edited, fullgraph=True, backend="aot_eager") if compiled else edited
    torch.testing.assert_close(run("tilewise", ours, *qkv(13)), edited("eager", eager, *qkv(13)))
