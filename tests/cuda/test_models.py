"""What only a GPU shows of Transformers: graphs, waits for the device, and the kernels that a batch reaches."""

import contextlib

import pytest
from support.gpu import needs

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import tilewise.transformers  # noqa: E402, F401

SIZES = {"vocab_size": 50, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2}


@pytest.fixture(autouse=True)
def gpu():
    needs("cuda:sm80")


def decoder(name="llama", dtype=torch.float32, **more):
    config = transformers.AutoConfig.for_model(name, **SIZES, num_key_value_heads=1, initializer_range=0.1, **more)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="tilewise", dtype=dtype).cuda()


def tokens(rows, length):
    return torch.randint(1, 50, (rows, length), device="cuda")


def padded_left(length, *padding):
    return (torch.arange(length) >= torch.tensor(padding)[:, None]).long().cuda()


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("queries", [1, 3])
@torch.no_grad()
def test_a_step_on_a_static_cache_replays_as_a_cuda_graph(queries):
    model, ids, real = decoder().eval(), tokens(2, 80 + 4 * queries), padded_left(80 + 4 * queries, 0, 37)
    cache, graph = transformers.StaticCache(model.config, 128), torch.cuda.CUDAGraph()
    prompt, first, *rest = ids.split([80, *[queries] * 4], 1)
    model(prompt, real, None, cache)
    step, got = first.clone(), []
    model(step, real, None, cache)
    with torch.cuda.graph(graph):
        logits = model(step, real, None, cache).logits
    for given in rest:
        step.copy_(given)
        graph.replay()
        got.append(logits.clone())
    model.set_attn_implementation("eager")
    torch.testing.assert_close(torch.cat(got, 1), model(ids, real).logits[:, -3 * queries :], atol=1e-4, rtol=1e-3)


@torch.no_grad()
def test_a_captured_prefill_replays_with_other_padding():
    model, ids, real = decoder("mistral", sliding_window=90).eval(), tokens(2, 200), padded_left(200, 0, 0)
    model(ids, real)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(ids, real, use_cache=False).logits
    real.copy_(padded_left(200, 150, 7) * padded_left(200, 0, 30).flip(1))
    graph.replay()
    model.set_attn_implementation("eager")
    torch.testing.assert_close(logits, model(ids, real).logits, atol=1e-4, rtol=1e-3)


def test_no_layer_waits_for_the_gpu_on_packed_sequences():
    model, ids = decoder(dtype=torch.bfloat16).train(), tokens(1, 300)
    starts = torch.tensor([0, 130, 300], dtype=torch.int32, device="cuda")
    model(ids, cu_seq_lens_q=starts, cu_seq_lens_k=starts)
    with never_waiting():
        logits = model(ids, cu_seq_lens_q=starts, cu_seq_lens_k=starts).logits
        logits.sum().backward()
    torch.testing.assert_close(logits[:, :130], model(ids[:, :130]).logits, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("packed", [False, True])
def test_training_on_a_long_batch_forms_no_mask(packed):
    length = 32768
    model, ids = decoder(dtype=torch.bfloat16).train(), tokens(1, length)
    positions = torch.arange(length, device="cuda")[None] % 1000
    described = {"position_ids": positions} if packed else {"attention_mask": padded_left(length, 5000)}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(ids, labels=ids, use_cache=False, **described).loss.backward()
    assert torch.cuda.max_memory_allocated() - before < length**2 * 0.75


def test_bert_trains_in_bfloat16_on_hoppers_dropout_kernels(kernels_of):
    needs("cuda:sm90")
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, attn_implementation="tilewise")).cuda()
    ids, real, losses = tokens(4, 200), padded_left(200, 0, 9, 80, 150).flip(1), []
    optimiser = torch.optim.Adam(model.train().parameters(), 0.003)

    def step():
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            losses.append(model(ids, real, labels=ids.masked_fill(real == 0, -100)).loss)
        losses[-1].backward()
        optimiser.step()

    assert sum("Thinning)2" in kernel.name for kernel in kernels_of(step)) == 4  # two passes of two layers
    for _ in range(20):
        step()
    assert losses[-1] < losses[0] / 4
