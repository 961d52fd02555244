"""`octavo.transformers`, against the same models with float weights and eager attention."""

import copy

import pytest
import torch
import transformers as tf

from octavo.torch import QuantizedEmbedding, QuantizedLinear, quantize_linears
from octavo.transformers import OctavoCache, OctavoConfig
from octavo.transformers.cache import CacheLayer
from octavo.transformers.masks import PatternMask
from tests.compare import assert_within

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {
    "intermediate_size": 96,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
}
MODELS = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER, tie_word_embeddings=True)),
    "gemma2": lambda: tf.Gemma2ForCausalLM(
        tf.Gemma2Config(**DECODER, sliding_window=4, attn_logit_softcapping=0.2)
    ),
    "gpt2": lambda: tf.GPT2LMHeadModel(
        tf.GPT2Config(**SIZES, bos_token_id=1, eos_token_id=2, initializer_range=0.1)
    ),
    "bert": lambda: tf.BertForMaskedLM(tf.BertConfig(**SIZES, intermediate_size=96, initializer_range=0.1)),
    "t5": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(**SIZES, num_decoder_layers=2, d_kv=16, d_ff=96, decoder_start_token_id=0)
    ),
}
IDS = torch.randint(3, 96, (2, 9), generator=torch.Generator().manual_seed(0))
PADDINGS = {
    "none": torch.ones(2, 9, dtype=torch.long),
    "left": torch.tensor([[1] * 9, [0] * 3 + [1] * 6]),
    "right": torch.tensor([[1] * 9, [1] * 6 + [0] * 3]),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def build(name, attention="eager"):
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    for part in model.modules():  # T5's stacks have configs of their own
        if isinstance(part, tf.PreTrainedModel):
            part.set_attn_implementation(attention)
    return model


def logits(model, padding="none", **options):
    """Of the real tokens."""
    if model.config.is_encoder_decoder:
        options["decoder_input_ids"] = IDS.flip(1)
    return model(IDS, attention_mask=PADDINGS[padding], **options).logits[PADDINGS[padding].bool()]


def generate(model, rows=2, **options):
    """The tokens, and each step's logits."""
    done = model.generate(
        IDS[-rows:],
        attention_mask=PADDINGS["left"][-rows:],
        **{"max_new_tokens": 6, "eos_token_id": None, "pad_token_id": 0, "do_sample": False} | options,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return done.sequences, torch.stack(done.logits)


def assert_same_generation(got, want):
    assert torch.equal(got[0], want[0])
    assert_within(got[1], want[1], 1e-4)


def quantized_layers(model):
    return {
        n for n, layer in model.named_modules() if isinstance(layer, QuantizedLinear | QuantizedEmbedding)
    }


# Weights.


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_quantized_as_it_loads_and_round_trips(name, tmp_path):
    floats = build(name)
    floats.save_pretrained(tmp_path / "float")
    options = {"attn_implementation": "octavo", "output_loading_info": True}
    model, info = type(floats).from_pretrained(
        tmp_path / "float", quantization_config=OctavoConfig(), **options
    )
    want, got = logits(floats, "right"), logits(model, "right")
    assert not any(info.values())
    assert_within(got, want, 0.03 * want.abs().max().item())
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert (
        0.25
        < model.get_memory_footprint() / floats.get_memory_footprint()
        < (0.6 if name == "llama" else 0.8)
    )

    quantize_linears(floats, 8, 64, embeddings="tied")
    assert quantized_layers(model) == quantized_layers(floats)
    assert_within(got, logits(floats, "right"), 1e-3)

    floats.save_pretrained(tmp_path / "replaced")
    again = type(floats).from_pretrained(tmp_path / "replaced", attn_implementation="octavo")
    assert_within(logits(again, "right"), got, 1e-3)

    model.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    again, info = type(floats).from_pretrained(tmp_path / "saved", **options)
    assert not any(info.values())
    assert again.config.quantization_config == OctavoConfig() != OctavoConfig(4)
    assert again.get_memory_footprint() == model.get_memory_footprint()
    again.tie_weights()
    assert torch.equal(logits(again, "right"), got)


def test_no_float_weight_is_kept_while_the_next_is_read(tmp_path, monkeypatch):
    from octavo.transformers import quantizer

    build("llama").save_pretrained(tmp_path)
    held, convert = [], quantizer.Quantize.convert

    def spy(self, input_dict, model, **options):
        held.append(
            sum(
                p.numel()
                for p in model.parameters()
                if p.ndim == 2 and type(p) is torch.nn.Parameter and not p.is_meta
            )
        )
        return convert(self, input_dict, model, **options)

    monkeypatch.setattr(quantizer.Quantize, "convert", spy)
    tf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=OctavoConfig())
    assert held == [0] * 15


def test_the_options_and_another_class_of_model(tmp_path):
    build("llama").save_pretrained(tmp_path)
    config = OctavoConfig(4, 32, skip=["layers.0"], precision="exact", scale_dtype=torch.float16, rotate=True)
    model = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, dtype=torch.bfloat16
    )
    format = model.lm_head.qweight.format
    assert (format.bits, format.group_size, format.scale_dtype, format.rotated) == (4, 32, "float16", True)
    assert (len(quantized_layers(model)), model.lm_head.precision) == (9, "exact")
    assert logits(model).dtype == torch.bfloat16
    model.save_pretrained(tmp_path / "saved")
    body = tf.AutoModel.from_pretrained(tmp_path / "saved")
    assert torch.equal(body(IDS).last_hidden_state, model.model(IDS).last_hidden_state)
    with pytest.raises(ValueError, match="OctavoConfig: bits"):
        OctavoConfig(3)
    with pytest.raises(ValueError, match="skip must name submodules"):
        tf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=OctavoConfig(skip=["head"]))


def test_a_classifier_of_another_size_is_made_anew_only_on_request(tmp_path):
    config = tf.BertConfig(**SIZES, intermediate_size=96, num_labels=2)
    tf.BertForSequenceClassification(config).save_pretrained(tmp_path)
    options = {"num_labels": 5, "quantization_config": OctavoConfig()}
    model = tf.BertForSequenceClassification.from_pretrained(
        tmp_path, ignore_mismatched_sizes=True, **options
    )
    assert isinstance(model.bert.pooler.dense, QuantizedLinear)
    assert model(IDS).logits.shape == (2, 5)
    assert model(IDS).logits.isfinite().all()
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        tf.BertForSequenceClassification.from_pretrained(tmp_path, **options)


def test_a_layer_that_must_compute_in_float32_still_does(tmp_path):
    build("t5").save_pretrained(tmp_path)
    for options in ({"quantization_config": OctavoConfig()}, {}):
        model = tf.T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=torch.float16, **options)
        block = model.encoder.block[0].layer[1].DenseReluDense
        assert (block.wi.weight.dtype, block.wo.weight.dtype) == (torch.float16, torch.float32)
        model.save_pretrained(tmp_path := tmp_path / "saved")


@pytest.mark.parametrize("equal", [True, False])
def test_a_checkpoint_that_holds_both_tied_weights(equal, tmp_path):
    floats = build("llama")
    floats.lm_head.weight = torch.nn.Parameter(floats.lm_head.weight * (1 if equal else -1))
    floats.save_pretrained(tmp_path)
    for options in ({"quantization_config": OctavoConfig()}, {}):
        model = tf.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        assert (model.lm_head.qweight is model.model.embed_tokens.qweight) == equal
        assert_within(logits(model), logits(floats), 0.1)
        model.save_pretrained(tmp_path := tmp_path / "saved")


# Attention.


@pytest.mark.parametrize("name", MODELS)
def test_attention_agrees_with_eager_and_writes_out_no_mask(name, monkeypatch):
    monkeypatch.setattr(PatternMask, "written_out", None)
    eager, ours = build(name), build(name, "octavo")
    for padding in PADDINGS:
        assert_within(logits(ours, padding), logits(eager, padding), 1e-4)


def test_other_masks_and_caches():
    eager, ours = build("gemma2"), build("gemma2", "octavo")
    packed = {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]), "use_cache": False}
    for options in (packed, {"attention_mask": torch.randn(2, 1, 9, 9)}):
        assert_within(ours(IDS, **options).logits, eager(IDS, **options).logits, 1e-4)
    for options in ({}, {"cache_implementation": "static", "disable_compile": True}):
        assert_same_generation(generate(ours, **options), generate(eager))


def test_a_model_with_attention_of_its_own_still_gets_its_mask():
    def bloom(attention):
        torch.manual_seed(0)
        return tf.AutoModelForCausalLM.from_config(
            tf.BloomConfig(**SIZES), attn_implementation=attention
        ).eval()

    assert torch.equal(logits(bloom("octavo"), "left"), logits(bloom("eager"), "left"))


def test_what_attention_cannot_honour_raises():
    model = build("gpt2", "octavo")
    with pytest.raises(ValueError, match="output_attentions"):
        logits(model, output_attentions=True)
    with pytest.raises(ValueError, match=r"no_grad"), torch.enable_grad():
        logits(model)
    with pytest.raises(ValueError, match=r"model\.eval"):
        logits(model.train())


def test_a_whole_model_compiles_to_one_graph():
    model = quantize_linears(build("llama", "octavo"), embeddings=True)
    model.config.num_hidden_layers = 1
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_within(logits(compiled, "left", use_cache=False), logits(model, "left"), 1e-3)


# The cache.


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "t5"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=str)
def test_generation_reads_the_cache_in_place(name, options, monkeypatch):
    monkeypatch.setattr("octavo.transformers.cache.LEAST_CAPACITY", 2)
    monkeypatch.setattr(CacheLayer, "_read", lambda *_: pytest.fail("the cache was copied out"))
    cache = tf.EncoderDecoderCache(OctavoCache(), OctavoCache()) if name == "t5" else OctavoCache()
    got = generate(build(name, "octavo"), cache=cache, **options)
    assert_same_generation(got, generate(build(name), **options))


def test_the_cache_serves_other_attention_and_guessed_tokens():
    eager, ours = build("llama"), build("llama", "octavo")
    assert_same_generation(generate(eager, cache=OctavoCache()), generate(eager))
    options = {"rows": 1, "max_new_tokens": 12}
    guessed = generate(ours, cache=OctavoCache(), assistant_model=build("gemma2"), **options)
    assert_same_generation(guessed, generate(eager, **options))


def test_an_int8_cache_is_cropped_copied_and_regrouped():
    model, cache = build("llama", "octavo"), OctavoCache("int8")
    whole = model(IDS, cache=cache).logits
    assert_within(whole, build("llama")(IDS).logits, 0.1)
    assert not torch.equal(whole, model(IDS).logits)
    stale = cache.layers[0].keys
    cache.crop(-3)
    with pytest.raises(RuntimeError, match="has changed"):
        stale.clone()
    other = copy.deepcopy(cache)
    other.batch_repeat_interleave(2)
    other.batch_select_indices(torch.tensor([3, 0, 2]))
    assert_within(model(IDS[[1, 0, 1], 6:], cache=other).logits, whole[[1, 0, 1], 6:], 1e-3)
    with pytest.raises(ValueError, match="OctavoCache: keys and values must"):
        model(IDS[:1], cache=cache)
    assert cache.get_seq_length() == 6
    cache.reset()
    assert_within(model(IDS[:1], cache=cache).logits, whole[:1], 1e-3)


def test_the_cache_keeps_no_view_of_the_callers_tensors():
    cache, reused = OctavoCache(), torch.empty(1, 2, 3, 16)
    for layer in range(2):
        cache.update(reused.fill_(layer), reused, layer)
    assert [(layer.keys.max().item(), layer.values.max().item()) for layer in cache.layers] == [
        (0, 0),
        (1, 1),
    ]


def test_the_cache_refuses_recurrent_layers():
    with pytest.raises(TypeError, match="use its own cache"):
        tf.MambaForCausalLM(tf.MambaConfig(**SIZES))(IDS, cache=OctavoCache(), use_cache=True)


def test_the_cache_in_a_compiled_model():
    model, cache = build("llama", "octavo"), OctavoCache()
    model.config.num_hidden_layers = 1  # tracing is slow
    model(IDS[:, :8], cache=cache)
    got = torch.compile(model, backend="eager")(IDS[:, 8:], cache=cache).logits
    assert_within(got, model(IDS).logits[:, 8:], 1e-4)


def test_the_cache_under_autocast():
    eager, ours = build("llama"), build("llama", "octavo")
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        got, want = logits(ours, cache=OctavoCache()), logits(eager)
    assert got.dtype == want.dtype
    assert_within(got.float(), want.float(), 0.1)
