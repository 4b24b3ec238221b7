"""Models give the same answers with `attn_implementation="tilewise"`."""

import copy
import types

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from packaging.version import Version  # noqa: E402
from support import tiny_models  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

import tilewise.transformers  # noqa: E402
from tilewise.transformers import forward, masks  # noqa: E402

SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SMALL | {
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "eos_token_id": None,
}
TINY = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 4},
    "gemma2": DECODER | {"sliding_window": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 2},
    "gpt_oss": DECODER | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
    "bert": SMALL | {"initializer_range": 0.3, "attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0},
}


def tiny_model(name, device, **changes):
    torch.manual_seed(0)
    kind = transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(name, **TINY[name] | changes)
    return kind.from_config(config, attn_implementation="tilewise").to(device)


def batch(padding, device):
    mask = torch.ones(2, 11, dtype=torch.long)
    mask[1, {"none": slice(0), "left": slice(4), "right": slice(7, None)}[padding]] = 0
    ids = torch.randint(3, 50, (2, 11), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def with_each(model, other, run):
    """The results of `run` under tilewise and under the other implementation."""
    results = []
    for implementation in ("tilewise", other):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        results.append(run())
    return results


def training_step(model, inputs):
    real = inputs["attention_mask"].bool()
    logits = model(**inputs).logits[real]
    loss = torch.nn.functional.cross_entropy(logits, inputs["input_ids"][real].roll(-1))
    return logits, torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("name", TINY)
def test_tiny_models_match_eager_with_gradients(device, name, padding):
    model, inputs = tiny_model(name, device).train(), batch(padding, device)
    torch.testing.assert_close(*with_each(model, "eager", lambda: training_step(model, inputs)), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_tiny_models_generate_as_eager_does(device, name, padding, cache):
    model = tiny_model(name, device).eval()
    settings = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    logits = with_each(model, "eager", lambda: model.generate(**batch(padding, device), **settings).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-3)


SEQ2SEQ = {"vocab_size": 50, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3}
SEQ2SEQ |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
OTHER_KINDS = {
    "bart": SEQ2SEQ,  # cross attention
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 8, "num_layers": 1},  # a learned bias
    "splinter": SMALL | {"initializer_range": 0.3},  # does not say whether it is causal
    "pegasus_x": SEQ2SEQ,  # its decoder says that it is not
}


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("name", OTHER_KINDS)
def test_other_kinds_of_model_match_eager(device, name, padding):
    if name == "t5" and not transformers.T5Model._supports_sdpa:
        pytest.skip("an older T5 runs attention code of its own")
    inputs, results = batch(padding, device), []
    for implementation in ("tilewise", "eager"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **OTHER_KINDS[name])
        model = transformers.AutoModel.from_config(config, attn_implementation=implementation).to(device).eval()
        targets = {"decoder_input_ids": inputs["input_ids"][:, :5]} if config.is_encoder_decoder else {}
        results.append(model(**inputs, **targets).last_hidden_state)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_packed_positions_and_beam_search_match_eager(device):
    model, inputs = tiny_model("llama", device).eval(), batch("left", device)
    positions = torch.arange(11, device=device).expand(2, -1) % 4
    packed = {"input_ids": inputs["input_ids"], "position_ids": positions, "use_cache": False}
    torch.testing.assert_close(*with_each(model, "eager", lambda: model(**packed).logits), atol=1e-4, rtol=1e-3)
    assert torch.equal(*with_each(model, "eager", lambda: model.generate(**inputs, num_beams=3, max_new_tokens=5)))


def test_a_model_compiles_into_one_graph(device):
    model, inputs = tiny_model("llama", device).eval(), batch("left", device) | {"use_cache": False}
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(**inputs).logits, model(**inputs).logits)


GEMMA4 = DECODER | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 32, "sliding_window": 16}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "vocab_size_per_layer_input": 50}
TINY_GEMMA4 = pytest.mark.skipif("gemma4_text" not in transformers.CONFIG_MAPPING, reason="an older Transformers")


def from_config(name, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="tilewise").eval()


@pytest.fixture
def calls(monkeypatch):
    """The options of every call that reaches tilewise."""
    seen, run = [], forward.calls.forward
    monkeypatch.setattr(forward.calls, "forward", lambda *args, **named: seen.append(args[1]) or run(*args, **named))
    return seen


def assert_matches_eager(model, run):
    with torch.no_grad():
        torch.testing.assert_close(*with_each(model, "eager", run), atol=2e-4, rtol=1e-3)


@TINY_GEMMA4
@pytest.mark.parametrize("keep", [0, 1, 4])
def test_gemma4_with_shared_layers_keeps_the_last_logits(keep, calls):
    model, ids = from_config("gemma4_text", GEMMA4), batch("none", "cpu")["input_ids"]
    assert_matches_eager(model, lambda: model(ids, logits_to_keep=keep).logits)
    assert len(calls) == 4


@TINY_GEMMA4
@pytest.mark.parametrize("padding", ["none", "left"])
def test_gemma4_with_shared_layers_generates_from_a_static_cache(padding):
    model = from_config("gemma4_text", GEMMA4)
    settings = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    assert_matches_eager(model, lambda: model.generate(**batch(padding, "cpu"), **settings).logits)


@TINY_GEMMA4
def test_gemma4_with_heads_of_the_default_size_matches_eager_with_gradients(device):
    settings = {name: value for name, value in GEMMA4.items() if "head_dim" not in name} | {"initializer_range": 0.05}
    model, inputs = from_config("gemma4_text", settings).to(device).train(), batch("left", device)
    assert {layer.self_attn.head_dim for layer in model.model.layers} == {256, 512}
    torch.testing.assert_close(*with_each(model, "eager", lambda: training_step(model, inputs)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v32", "glm_moe_dsa"])
def test_latent_and_sparse_models_match_eager(device, name, calls):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("an older Transformers")
    config, inputs = next(tiny_models.tiny_configs(name))(), batch("left", device)
    config.num_key_value_heads = config.num_attention_heads
    model = tiny_models.build(tiny_models.model_class(name), config, "tilewise").to(device)
    assert_matches_eager(model, lambda: model(**inputs).logits)
    assert_matches_eager(model, lambda: model.generate(**inputs, **STATIC | {"cache_implementation": None}).logits)
    assert calls and all(name == "deepseek_v3" or call["key_indices"].shape[-1] == 4 for call in calls)
    torch.testing.assert_close(*with_each(model, "eager", lambda: training_step(model, inputs)), atol=1e-4, rtol=1e-3)


def registered(*arguments, module=None, **keywords):
    return transformers.AttentionInterface()["tilewise"](module, *arguments, **keywords)[0].transpose(1, 2)


def qkv(length=6):
    return torch.randn(3, 1, 2, length, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("mask", [None, torch.zeros(1, 1, 6, 6), torch.ones(1, 1, 6, 6, dtype=torch.bool)])
def test_indices_choose_the_keys(mask):
    q, k, v = qkv()
    indices = torch.stack([torch.arange(6).flip(0), torch.full((6,), -1)], -1)[None]
    torch.testing.assert_close(registered(q, k, v, mask, indices=indices), v.flip(2))
    with pytest.raises(ValueError, match="`indices` must be integers"):
        registered(q, k, v, mask, indices=indices.float())


@pytest.mark.parametrize("training", [False, True])
def test_a_repeated_index_counts_once_and_one_outside_the_keys_not_at_all(training):
    q, k, v = qkv().requires_grad_(training)
    want = tilewise.attention(q, k[:, :, [1, 4]], v[:, :, [1, 4]])
    torch.testing.assert_close(registered(q, k, v, None, indices=torch.tensor([[[4, 1, 6, 4, -3]] * 6])), want)


@pytest.mark.parametrize("training", [False, True])
def test_grouped_heads_share_their_indices(training):
    q, k, v = qkv().requires_grad_(training)
    indices = torch.tensor([3, 5]).view(1, 2, 1, 1).expand(-1, -1, 6, -1)
    want = v.gather(2, indices.expand_as(v)).repeat_interleave(2, 1)
    torch.testing.assert_close(registered(q.repeat(1, 2, 1, 1), k, v, None, indices=indices), want)


@pytest.mark.parametrize(("chosen", "option"), [(8, "key_indices"), (9, "mask")])
def test_many_queries_gather_only_a_few_keys(chosen, option, calls):
    q, k, v = qkv(64)
    got = registered(q, k, v, None, indices=torch.arange(chosen).expand(1, 64, -1))
    torch.testing.assert_close(got, tilewise.attention(q, k[:, :, :chosen], v[:, :, :chosen]))
    assert list(calls[0]) == [option]


def test_indices_leave_a_row_that_the_mask_hides_at_the_mean():
    """Older releases pass the plain padding mask beside the indices."""
    q, k, v = qkv()
    mask = torch.zeros(1, 1, 6, 6).index_fill(2, torch.tensor(0), torch.finfo().min)
    want = torch.cat([v.mean(2, keepdim=True), v[:, :, [2] * 5]], 2)
    torch.testing.assert_close(registered(q, k, v, mask, indices=torch.full((1, 6, 1), 2)), want)


def test_indices_that_repeat_the_mask_change_nothing_on_a_padded_row():
    q, k, v = qkv()
    mask = torch.full((1, 1, 6, 6), -torch.inf).index_fill(3, torch.tensor(2), torch.finfo().min)
    torch.testing.assert_close(registered(q, k, v, mask, indices=torch.full((1, 6, 1), 2)), v[:, :, [2] * 6])


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("positions", [False, True])
def test_packed_sequences_do_not_see_each_other(device, use_cache, positions):
    model, ids = tiny_model("llama", device).eval(), batch("none", device)["input_ids"][:1]
    starts = torch.tensor([0, 4, 4, 11], dtype=torch.int32, device=device)
    packed = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 7, "max_length_k": 7}
    if positions:  # Rotary positions are relative, so they may also run on.
        packed["position_ids"] = torch.cat([torch.arange(4), torch.arange(7)])[None].to(device)
    got = model(ids, use_cache=use_cache, **packed).logits
    model.set_attn_implementation("eager")
    want = torch.cat([model(part).logits for part in ids.split([4, 7], 1)], 1)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("starts", "key_starts"),
    [([0, 6], None), ([0, 2, 6], [0, 3, 6]), ([0, 5], [0, 5]), ([1, 6], [1, 6]), ([0, 4, 2, 6], [0, 4, 2, 6])],
)
def test_packing_that_does_not_fit_is_refused(starts, key_starts):
    with pytest.raises(ValueError, match="cu_seq_lens_q and cu_seq_lens_k must be"):
        registered(*qkv(), None, cu_seq_lens_q=starts, cu_seq_lens_k=key_starts)


def test_a_layer_without_a_mask_is_taken_at_its_word_or_refused():
    (q, k, v), causal = qkv(), types.SimpleNamespace(is_causal=True)
    want = tilewise.attention(q, k, v, causal=True, window=(2, 0))
    assert torch.equal(registered(q, k, v, None, module=causal, sliding_window=3), want)
    with pytest.raises(NotImplementedError, match="where the queries stand"):
        registered(q[:, :, :2], k, v, None, module=causal)
    with pytest.raises(NotImplementedError, match="may be a padding mask"):
        registered(q, k, v, torch.ones(1, 6, dtype=torch.long))


def test_an_unknown_argument_is_refused_and_a_models_own_input_is_not():
    model, inputs = tiny_model("llama", "cpu").eval(), batch("none", "cpu")
    with pytest.raises(NotImplementedError, match="`temperatures`, which tilewise does not know"):
        model(**inputs, temperatures=torch.ones(2))
    idle = {"token_type_ids": inputs["input_ids"] * 0, "labels": inputs["input_ids"], "num_items_in_batch": 20}
    assert_matches_eager(model, lambda: model(**inputs, **idle, temperatures=None, output_hidden_states=True).loss)

    class WithExtraInput(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, flavour=None):
            return super().forward(input_ids, attention_mask, flavour=flavour)

    model = WithExtraInput(model.config)
    assert_matches_eager(model, lambda: model(**inputs, flavour=1).logits)


def test_attention_weights_are_refused():
    model, inputs = tiny_model("llama", "cpu").eval(), batch("none", "cpu")
    asked = {"output_attentions": True}
    for call in (model, model.forward, lambda **x: model.generate(**x, max_new_tokens=1, return_dict_in_generate=True)):
        with pytest.raises(NotImplementedError, match="output_attentions=True"):
            call(**inputs, **asked)
    with pytest.raises((NotImplementedError, ValueError), match="output_attentions"):
        tiny_model("llama", "cpu", **asked)(**inputs)
    model.set_attn_implementation("eager")
    assert len(model(**inputs, **asked).attentions) == 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_batch_without_padding_builds_no_mask(mode, calls, monkeypatch):
    monkeypatch.setattr(masks, "eager_mask", lambda **_: pytest.fail("a mask was built"))
    with mode():
        tiny_model("llama", "cpu")(**batch("none", "cpu"))
        tiny_model("bert", "cpu")(**batch("none", "cpu"))
    assert [call.get("causal") for call in calls] == [True, True, None, None]
    assert not any("mask" in call or "bias" in call for call in calls)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_that_reads_or_edits_its_mask_gets_that_of_eager(mode):
    q, k, v = qkv()
    with mode():
        mask = masks.make_mask(batch_size=1, q_length=6, kv_length=6)
        assert torch.equal(mask[0, 0] == 0, torch.ones(6, 6, dtype=torch.bool).tril())
        mask[..., :] = 0
        torch.testing.assert_close(registered(q, k, v, mask), tilewise.attention(q, k, v))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_padded_batch_in_bfloat16_stays_near_float32(device, autocast):
    model, inputs = tiny_model("mistral", device, initializer_range=0.1).eval(), batch("left", device)
    want = model(**inputs).logits
    with torch.autocast(device, enabled=autocast):
        got = (model if autocast else model.bfloat16())(**inputs).logits
    torch.testing.assert_close(got.float(), want, atol=0.06, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_matches_eager(device, reentrant):
    model, inputs = tiny_model("mistral", device).train(), batch("none", device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def gradients():
        model.zero_grad()
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        return [x.grad for x in model.parameters()]

    torch.testing.assert_close(*with_each(model, "eager", gradients), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_or_layer_stays_causal_without_a_mask(whole):
    model, ids, seen = tiny_model("llama", "cpu").eval(), batch("none", "cpu")["input_ids"], []
    want = model(ids).logits

    def backend(graph, _):
        seen.extend(node for node in graph.graph.nodes if "tilewise" in str(node.target))
        return graph

    model = copy.deepcopy(model)
    (model if whole else model.model.layers[0]).compile(fullgraph=True, backend=backend)
    assert torch.equal(model(ids).logits, want)
    assert seen and all(len(node.all_input_nodes) == 3 for node in seen)


@pytest.mark.parametrize("keyword", ["sinks", "block_indices"])
def test_a_keyword_that_changes_the_answer_is_not_ignored(keyword):
    x = torch.ones(1, 1, 2, 4)
    with pytest.raises(NotImplementedError, match="tilewise lacks"):
        transformers.AttentionInterface()["tilewise"](None, x, x, x, None, **{keyword: x})


def test_bert_trains_with_its_default_dropout(device, calls):
    torch.manual_seed(0)
    config = transformers.BertConfig(**SMALL)
    model = transformers.AutoModelForMaskedLM.from_config(config, attn_implementation="tilewise").to(device).train()
    inputs, optimiser, losses = batch("right", device), torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(20):
        optimiser.zero_grad()
        losses.append(model(**inputs, labels=inputs["input_ids"]).loss)
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 4 and {call["dropout"] for call in calls} == {0.1}
    model.eval()(**inputs)
    assert "dropout" not in calls[-1]


def test_dropout_has_the_mean_and_the_spread_of_eagers(device):
    model = tiny_model("llama", device, attention_dropout=0.3, num_hidden_layers=1).train()
    ids, seen = batch("none", device)["input_ids"][:1].expand(2000, -1), []
    model.model.layers[0].self_attn.register_forward_hook(lambda _, __, out: seen.append(torch.std_mean(out[0], 0)))
    with torch.no_grad():
        with_each(model, "eager", lambda: model(ids))
    (spread, mean), (eager_spread, eager_mean) = seen
    torch.testing.assert_close(spread, eager_spread, atol=0, rtol=0.15)
    assert ((mean - eager_mean).abs() < 0.15 * eager_spread).all()


STATIC = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
STATIC |= {"output_logits": True, "return_dict_in_generate": True}


def test_generation_from_a_static_cache_compiles_into_two_graphs():
    model, inputs, graphs = tiny_model("llama", "cpu", num_hidden_layers=1).eval(), batch("left", "cpu"), []
    want = model.generate(**inputs, **STATIC).logits
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(model.generate(**inputs, **STATIC).logits, want)
    assert len(graphs) == 2 and all("kv_lens" in graph.code for graph in graphs)


@pytest.mark.parametrize("queries", [1, 3])
def test_a_step_on_a_static_cache_replays_as_a_cuda_graph_would(queries, monkeypatch):
    """The trace keeps only operators and addresses, and fails if the host reads a tensor."""

    def step(ids, real):
        return model(ids, real, None, cache).logits

    model, inputs = tiny_model("llama", "cpu").eval(), batch("left", "cpu")
    (prompt, first, *rest), real = (
        inputs["input_ids"].split([2, *[queries] * (9 // queries)], 1),
        inputs["attention_mask"],
    )
    cache = transformers.StaticCache(model.config, 16)
    with torch.no_grad():
        want = model(**inputs).logits[:, 5:]
        step(prompt, real)
        monkeypatch.setattr(masks, "is_tracing", lambda _: queries > 1)  # a step of one token need not even know
        graph = make_fx(step)(first, real)
        torch.testing.assert_close(torch.cat([graph(x, real) for x in rest], 1)[:, -6:], want, atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="an older Transformers")
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_generate_batch_gives_the_tokens_of_eager(device, name, calls):
    model, ids = tiny_model(name, device).eval(), batch("none", device)["input_ids"][0]
    prompts = [ids[:length].tolist() for length in (11, 2, 7)]
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=32, max_batch_tokens=8)
    results = model.generate_batch(prompts, settings, sizes, progress_bar=False)
    assert "kv_lens" in calls[-1] and not any(call.keys() & {"mask", "bias"} for call in calls)
    assert model.config._attn_implementation == "tilewise"
    model.set_attn_implementation("eager")
    want = [model.generate(ids[None, : len(x)], max_new_tokens=6, do_sample=False)[0, -6:].tolist() for x in prompts]
    assert [result.generated_tokens for result in results.values()] == want


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_models_match_sdpa(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="tilewise")
    prompts = ["The softmax of a long row can be computed one block at a time, because", "Water boils at"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    settings = {"max_new_tokens": 20, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    assert torch.equal(*with_each(model, "sdpa", lambda: model.generate(**inputs, **settings)))
    # In evaluation mode every dropout is 0, and gradients still flow.
    (_, got), (_, want) = with_each(model, "sdpa", lambda: training_step(model, inputs))
    for a, b in zip(got, want, strict=True):
        assert (a - b).norm() <= 1e-3 * b.norm()
