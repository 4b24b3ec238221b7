"""A model that tilewise would not serve is refused with the reason, however the name reaches it."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from support import tiny_models  # noqa: E402
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS  # noqa: E402
from transformers.models.llama import modeling_llama  # noqa: E402

import tilewise.transformers  # noqa: E402, F401

OWN_CODE = 'cannot use attn_implementation="tilewise": .* runs attention code of its own'
NEO = {"hidden_size": 16, "vocab_size": 99, "max_position_embeddings": 16}
IDS = tiny_models.text("none")["input_ids"]


def tiny(name):
    return next(tiny_models.tiny_configs(name))()


def refused(reason=OWN_CODE):
    return pytest.raises(ValueError, match=reason)


@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("bloom", "BloomForCausalLM"),
        ("mpt", "MptForCausalLM"),
        ("roformer", "RoFormerModel"),
        ("blip_text_model", "BlipTextModel"),
        ("gpt_neo", "GPTNeoForCausalLM"),
        ("bark", "BarkModel"),
        ("git", "GitForCausalLM"),
    ],
)
def test_a_model_with_attention_of_its_own_is_refused_when_built(name, cls):
    config = transformers.BlipTextConfig() if name == "blip_text_model" else transformers.CONFIG_MAPPING[name]()
    with refused(), torch.device("meta"):
        getattr(transformers, cls)._from_config(config, attn_implementation="tilewise")


@pytest.mark.parametrize("name", ["bloom", "gpt_neo"])
def test_every_way_of_choosing_is_refused(name, tmp_path):
    auto = transformers.AutoModelForCausalLM
    config = tiny(name) if name == "bloom" else transformers.GPTNeoConfig(**NEO)
    model = auto.from_config(copy.deepcopy(config)).eval()
    want = model(IDS).logits
    model.save_pretrained(tmp_path)
    with refused():
        auto.from_pretrained(tmp_path, attn_implementation="tilewise")
    with refused():
        auto.from_config(transformers.AutoConfig.from_pretrained(tmp_path, attn_implementation="tilewise"))
    config._attn_implementation = "tilewise"
    with refused():
        type(model)(config)
    for choice in ("tilewise", {"": "tilewise"}):
        with refused():
            model.set_attn_implementation(choice)
        assert model.config._attn_implementation == "eager"
        assert torch.equal(model(IDS).logits, want)
    model.config._attn_implementation = "tilewise"
    with refused():
        model(IDS)
    with refused():
        model.generate(IDS, max_new_tokens=1)


def test_subclasses_are_judged_by_their_layers_and_not_by_their_flags():
    class Config(transformers.BloomConfig):
        model_type = "my_bloom"

    class Model(transformers.BloomModel):
        _supports_sdpa = _supports_attention_backend = True

    for cls in (transformers.BloomModel, Model):
        with refused():
            cls(Config(vocab_size=99, attn_implementation="tilewise"))


def test_a_model_without_attention_is_refused_unless_it_is_a_part():
    with refused("none of its layers calls AttentionInterface"):
        transformers.AutoModel.from_config(tiny("resnet"), attn_implementation="tilewise")
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]))
    with torch.device("meta"):
        assert transformers.AutoModel.from_config(config, attn_implementation="tilewise")


def test_each_part_is_judged_under_its_own_name():
    def config():
        return transformers.LlavaConfig(text_config=tiny("bloom"), vision_config=tiny("clip_vision_model"))

    for choice in ("tilewise", {"text_config": "tilewise"}):
        with refused("BloomModel " + OWN_CODE):
            transformers.AutoModel.from_config(config(), attn_implementation=choice)
    model = transformers.AutoModel.from_config(config(), attn_implementation="eager")
    for choice in ("tilewise", {"text_config": "tilewise"}):
        with refused("BloomModel " + OWN_CODE):
            model.set_attn_implementation(choice)
        assert {x._attn_implementation for x in (model.config, model.config.vision_config)} == {"eager"}
    model.set_attn_implementation({"vision_config": "tilewise"})
    assert model.vision_tower.config._attn_implementation == "tilewise"


@pytest.mark.skipif(not transformers.T5Model._supports_sdpa, reason="an older T5 runs attention code of its own")
def test_a_name_that_does_not_reach_the_layers_is_refused():
    model = transformers.AutoModel.from_config(tiny("t5"), attn_implementation="eager").eval()
    if model.encoder.config is model.config:
        pytest.skip("this T5 shares one config")
    model.config._attn_implementation = "tilewise"
    with refused("its layers hold other configs"):
        model(IDS, decoder_input_ids=IDS)


def llama_with(attention):
    """As remote code does it: the layers are replaced after the base class has built and checked its own."""

    class Model(transformers.LlamaModel):
        def __init__(self, config):
            super().__init__(config)
            for index, layer in enumerate(self.layers):
                layer.self_attn = attention(config, index)

    config = tiny("llama")
    config._attn_implementation = "tilewise"
    return Model(config).eval()


class Wrapping(modeling_llama.LlamaAttention):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


class Replacing(modeling_llama.LlamaAttention):
    def forward(self, hidden_states, **kwargs):
        return (hidden_states @ hidden_states.mT).softmax(-1) @ hidden_states, None


def eager_with_temperature(module, query, key, value, attention_mask, **kwargs):
    return (query @ key.mT / module.config.temperature + attention_mask).softmax(-1) @ value, None


class Withholding(modeling_llama.LlamaAttention):
    def forward(self, hidden_states, attention_mask, **kwargs):
        function = ALL_ATTENTION_FUNCTIONS.get(self.config._attn_implementation, eager_with_temperature)
        return function(self, *[hidden_states[:, None]] * 3, attention_mask)


def assert_matches_eager(model):
    got = model(IDS).last_hidden_state
    model.config._attn_implementation = "eager"
    torch.testing.assert_close(got, model(IDS).last_hidden_state)


def test_layers_that_we_have_never_seen():
    assert_matches_eager(llama_with(Wrapping))
    with refused("none of its layers calls AttentionInterface"):
        llama_with(Replacing)(IDS)
    with refused("Withholding gives `temperature` only to its eager attention"):
        llama_with(Withholding)(IDS)


def test_a_causal_layer_that_the_model_leaves_without_a_mask():
    class Unmasked(modeling_llama.LlamaAttention):
        def forward(self, attention_mask, **kwargs):
            return super().forward(attention_mask=None, **kwargs)

    class MaskedForEager(modeling_llama.LlamaAttention):
        def forward(self, attention_mask, **kwargs):
            mask = attention_mask if self.config._attn_implementation == "eager" else None
            return super().forward(attention_mask=mask, **kwargs)

    with pytest.raises(NotImplementedError, match="says that it is causal, but the model gave it no mask"):
        llama_with(Unmasked)(IDS)
    assert_matches_eager(llama_with(MaskedForEager))


def test_heads_past_the_limit_are_refused_when_built():
    config = tiny("llama")
    config.head_dim = 2048
    with refused("heads of size 2048"):
        transformers.AutoModel.from_config(config, attn_implementation="tilewise")
