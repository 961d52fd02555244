"""A GGUF file is the model that it was converted from, with the values that the `gguf` package reads."""

import json
import pickle
import struct

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

import octavo as ov
from octavo.checkpoints.checkpoint import Checkpoint
from octavo.cli import main
from octavo.engine.plan import make_plan
from tests import ranks
from tests.compare import assert_same_bits, assert_within
from tests.models import EOS, REFERENCE_TEXT, altered, reference_logits, scripted, some_ids, tiny

gguf = pytest.importorskip("gguf")
from tests.ggufs import Type, convert, tokenizer_keys, write  # noqa: E402

IDS = some_ids(24)
EXACT = {"precision": "exact", "kv_dtype": "float32"}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1}
MIXED = {"attn_[qk]|ffn_up": "Q4_K", "attn_v": "F16", "ffn_gate|down|embd": "Q6_K", "output": "Q4_K"}
SHORT = {"original_max_position_embeddings": 256, "rope_theta": 500.0}
GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 5}
DIVISORS = np.linspace(1, 3, 8, dtype=np.float32)
LONGROPE = {"rope_type": "longrope", "short_factor": DIVISORS.tolist(), "long_factor": DIVISORS.tolist()}
YARN = {"rope_type": "yarn", "factor": 4.0, **SHORT}
YARN_KEYS = {
    "{}.rope.scaling.type": "yarn",
    "{}.rope.scaling.factor": 4.0,
    "{}.rope.scaling.original_context_length": 256,
}
GEMMA_YARN = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0}}
# The family, its config, and the keys and vectors in which a file says what the usual ones do not.
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}, {}, {}),
    "llama-divided": (
        "llama",
        {"tie_word_embeddings": True, "rope_parameters": {**LONGROPE, **SHORT, "attention_factor": 1.0}},
        {},
        {"rope_freqs": DIVISORS},
    ),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}, YARN_KEYS, {}),
    "qwen3": ("qwen3", {}, {}, {}),
    "gpt2": ("gpt2", {"n_inner": 48}, {}, {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "pad_token_id": None}, {}, {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, {}, {}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6}, {}, {}),
    "gemma3-yarn": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA_YARN},
        YARN_KEYS | {"{}.rope.freq_base": 500.0},
        {},
    ),
    "gemma3-unwindowed": (
        "gemma3_text",
        GEMMA | {"layer_types": ["full_attention"] * 2},
        {"{}.attention.sliding_window": None},
        {},
    ),
    "phi3": (
        "phi3",
        {"pad_token_id": None, "sliding_window": 5, "partial_rotary_factor": 0.5},
        {"{}.rope.dimension_count": 8},
        {},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 3}, {}, {}),
    "qwen3moe": (
        "qwen3_moe",
        {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "norm_topk_prob": True},
        {},
        {},
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file of several types, and transformers' logits for its values."""
    parent = tmp_path_factory.mktemp("gguf")
    values = convert(tiny(**WIDE), parent / "mixed.gguf", MIXED)
    folder = altered(tiny(**WIDE), parent, tensors=lambda arrays: arrays.update(values))
    return parent / "mixed.gguf", reference_logits(folder, IDS)


@pytest.mark.parametrize("case", FAMILIES)
def test_each_family_matches_transformers(path, case):
    family, settings, keys, vectors = FAMILIES[case]
    extra = {f"{name}.weight": (vector, Type.F32) for name, vector in vectors.items()}
    convert(tiny(family, **settings), path, keys=keys, edit=lambda tensors: tensors.update(extra))
    want = reference_logits(tiny(family, **settings), IDS)
    assert_within(ov.load_model(path, **EXACT).logits(IDS), want, 1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt2", {"n_inner": 64}), ("mixtral", {"num_local_experts": 3, "intermediate_size": 64})],
)
def test_positions_routers_and_experts_may_be_quantized(path, tmp_path, family, settings):
    source = tiny(family, **settings)
    values = {
        name: w.T.copy() if ".c_" in name else w for name, w in convert(source, path, {"": "Q8_0"}).items()
    }
    want = reference_logits(altered(source, tmp_path, tensors=lambda arrays: arrays.update(values)), IDS)
    assert_within(ov.load_model(path, **EXACT).logits(IDS), want, 1e-3)


def test_mixed_types_match_transformers_and_survive_saving(backend, mixed, tmp_path):
    path, want = mixed
    model = ov.load_model(path, device=backend.device, **EXACT)
    logits = model.logits(IDS)
    assert_within(logits, want, 2e-3)
    ov.Executor(model).save(tmp_path / "saved")
    saved = ov.load_model(tmp_path / "saved", device=backend.device, **EXACT)
    assert_same_bits(saved.logits(IDS), logits)
    assert saved.encode("hi", chat=True) == ov.load_model(tiny()).encode("hi", chat=True)
    assert repr(saved) == repr(model)
    assert "Q4_K, Q6_K" in repr(model)


def test_a_quantized_file_keeps_its_size_and_its_bits(mixed):
    path, want = mixed
    model = ov.load_model(path)
    assert model.nbytes <= 1.1 * path.stat().st_size
    logits = model.logits(IDS)
    assert np.linalg.norm(logits - want) < 0.03 * np.linalg.norm(want)
    assert_same_bits(model.logits(IDS[:5]), logits[:5])
    assert model.generate(IDS, 3, draft=ov.load_model(tiny(), bits=None)) == model.generate(IDS, 3)
    assert_same_bits(pickle.loads(pickle.dumps(model)).logits(IDS), logits)


@pytest.mark.parametrize("options", [{"bits": 8}, {"bits": None}, {"group_size": 32}, {"budget": 4}])
def test_a_quantized_file_is_not_quantized_again(mixed, options):
    with pytest.raises(ValueError, match=f"already quantized .*Q4_K, Q6_K.*{next(iter(options))}"):
        ov.load_model(mixed[0], **options)


def test_a_file_of_floats_stays_so_unless_asked(path, tmp_path):
    values = convert(tiny(), path, {"attn": "F16", "ffn": "BF16"})
    folder = altered(tiny(), tmp_path, tensors=lambda arrays: arrays.update(values))
    assert_within(ov.load_model(path, **EXACT).logits(IDS), reference_logits(folder, IDS), 1e-3)
    assert_same_bits(ov.load_model(path, bits=8).logits(IDS), ov.load_model(folder, bits=8).logits(IDS))


def test_the_command_line_takes_a_file(mixed, capsys, tmp_path):
    path, _ = mixed
    assert not main(["generate", "hi", "--model", str(path), "--max-new-tokens", "3"])
    assert capsys.readouterr().out == ov.load_model(path).generate("hi", 3, chat=True) + "\n"
    assert not main(["plan", str(path), "--tensor-parallel", "2"])
    assert "Q4_K, Q6_K" in capsys.readouterr().out
    assert not main(["quantize", str(path), str(tmp_path / "saved")])
    for name in (path, tmp_path / "saved"):
        assert make_plan("plan", name).ranks[0].weight_bytes == ov.load_model(name).nbytes


@pytest.mark.process
def test_ranks_may_cut_blocks_and_pieces(mixed, tmp_path):
    ov.Executor(ov.load_model(mixed[0])).save(tmp_path / "saved")
    cases = [(mixed[0], {}), (tmp_path / "saved", {})]
    ranks.succeed(
        3, ranks.match_one_rank, ranks.save_one_ranks_results(tmp_path / "results", cases, IDS), [(3, 1)]
    )


def test_splits_are_found_from_any_one_or_from_their_folder(tmp_path, path):
    convert(tiny(), path)
    want = ov.load_model(path).logits(IDS)
    (folder := tmp_path / "splits").mkdir()
    convert(tiny(), folder / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(folder.iterdir())
    for name in (first, second, folder):
        assert_same_bits(ov.load_model(name).logits(IDS), want)
    (folder / "other.gguf").write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match=rf"several GGUF models.*{first.name}, .*other\.gguf$"):
        ov.load_model(folder)
    with pytest.raises(ValueError, match="split 1 of 3, so its name must end in -00001-of-00003"):
        ov.load_model(folder / "other.gguf")
    third.replace(second)
    with pytest.raises(ValueError, match=f"{second.name}: it is split 3 of 3"):
        ov.load_model(first)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"{second.name} is missing"):
        ov.load_model(first)


def test_an_answer_ends_at_a_known_spelling_too(tmp_path, path):
    convert(scripted(tmp_path, [5, 6, EOS, 7]), path, keys={"tokenizer.ggml.eos_token_id": EOS + 2})
    assert ov.load_model(path).generate([5], 4) == [6]


def test_a_turns_end_is_one_token_and_a_stop_even_if_it_is_typed_as_text(tmp_path, path):
    spelling = tokenizer_keys(tiny())["tokenizer.ggml.tokens"][EOS]
    keys = {"tokenizer.ggml.eos_token_id": EOS + 2, "tokenizer.ggml.token_type": [1] * (EOS + 1) + [3, 3]}
    convert(scripted(tmp_path, [5, 6, EOS, 7]), path, keys=keys)
    model = ov.load_model(path)
    assert model.encode(spelling) == [EOS]
    assert model.generate([5], 4) == [6]


@pytest.mark.parametrize("name", ["padding", "unknown", "bos"])
def test_an_ordinary_token_stays_text_whatever_the_file_calls_it(path, name):
    token = tokenizer_keys(tiny())["tokenizer.ggml.tokens"].index("!")
    convert(tiny(), path, keys={f"tokenizer.ggml.{name}_token_id": token})
    vocabulary = Checkpoint("test", path).vocabulary()
    assert vocabulary.decode(vocabulary.encode("test", "a != b!")) == "a != b!"


def test_a_chat_template_that_is_only_a_name_is_refused(path):
    convert(tiny(), path, keys={"tokenizer.chat_template": "mistral-v3"})
    with pytest.raises(ValueError, match="only the name 'mistral-v3'"):
        Checkpoint("test", path).vocabulary().encode("test", "Hello", chat=True)


def tokenizer_in(path, tokenizer, keys):
    """Ours, from a file with the vocabulary of `tokenizer`."""
    tokens = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)
    types = [3 if token in ("<s>", "<unk>") else 6 if token.startswith("<0x") else 1 for token in tokens]
    own = {
        "tokens": tokens,
        "token_type": types,
        "bos_token_id": tokens.index("<s>"),
        "eos_token_id": 0,
        **keys,
    }
    embedding = {"token_embd.weight": (np.zeros((len(tokens), 32), np.float32), Type.F32)}
    convert(
        tiny(tie_word_embeddings=True),
        path,
        keys={f"tokenizer.ggml.{key}": value for key, value in own.items()},
        edit=lambda tensors: tensors.update(embedding),
    )
    return Checkpoint("test", path).vocabulary()


CORPUS = REFERENCE_TEXT.read_text("utf-8")[:9000] + " I'LL pay  1234567 ...\n\n1. éé 雪雪 CamelCase a/\n" * 30
TEXT = " It's the NameError I'LL pay  1234567 for...\n\n1. é 雪🙂<s> CamelCase a/\n\t x  "


@pytest.mark.parametrize("pre", ["gpt-2", "smollm", "llama-bpe", "qwen2"])
def test_byte_level_tokenizers_are_rebuilt(path, pre):
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    pattern = {"llama-bpe": TikTokenConverter().pattern, "qwen2": PRETOKENIZE_REGEX}.get(pre)
    steps = [pre_tokenizers.Digits(True)] * (pre == "smollm")
    steps += [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    tokenizer = Tokenizer(models.BPE(ignore_merges=pre == "llama-bpe"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)  # merges span any pieces
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, special_tokens=["<s>"])
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(False, use_regex=not pattern)]
    )
    merges = [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    ours = tokenizer_in(path, tokenizer, {"pre": pre, "merges": merges})
    ids = ours.encode("test", TEXT)
    assert ids == [0] * (pre == "llama-bpe") + tokenizer.encode(TEXT).ids
    assert ours.decode(ids) == TEXT.replace("<s>", "")


def test_a_sentencepiece_tokenizer_is_rebuilt_from_its_scores(path):
    from transformers.tokenization_utils_base import generate_merges

    words = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Itshepay1"]
    words += ["he", "▁t", "th", "▁the", "▁▁", "ay", "pa", "▁p", "▁pay"]
    vocab = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocab, generate_merges(vocab), byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(["<s>"])
    ours = tokenizer_in(path, tokenizer, {"model": "llama", "scores": [-1.0 * i for i in vocab.values()]})
    assert ours.encode("test", TEXT) == [1, *tokenizer.encode(TEXT).ids]
    assert ours.decode(ours.encode("test", "the pay 雪")) == "the pay 雪"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "mamba"}, "general.architecture .* 'mamba'"),
        ({"general.type": "adapter"}, "general.type .* 'adapter'"),
        ({"general.alignment": 0}, "general.alignment"),
        ({"tokenizer.ggml.pre": "viking"}, "tokenizer.ggml.pre .* 'viking'"),
        ({"tokenizer.ggml.pre": None}, "tokenizer.ggml.pre is missing"),
        ({"tokenizer.ggml.model": "bert"}, "tokenizer.ggml.model .* 'bert'"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type has 1 items for 259"),
        ({"tokenizer.ggml.token_type": None, "tokenizer.ggml.merges": ["a b"]}, "merges has 'a b'"),
        ({"tokenizer.ggml.tokens": ["a"] * 259}, "'a' twice"),
        ({"tokenizer.ggml.eos_token_id": 259}, "eos_token_id"),
        ({"{}.rope.scaling.type": "novel"}, "rope.scaling.type .* 'novel'"),
        ({"{}.rope.scaling.attn_factor": 2.0}, "attn_factor"),
        ({"{}.rope.dimension_count": 8}, "rope.dimension_count = 8"),
        ({"{}.attention.causal": False}, "attention.causal"),
        ({"{}.attention.head_count": None}, "attention.head_count is missing"),
        ({"{}.block_count": 3}, r"lacks the tensor blk\.2\."),
        ({"{}.block_count": 1}, r"has the tensor blk\.1\."),
        ({"{}.embedding_length": 2**29}, "token_embd.weight the shape"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused_by_name(path, keys, cause):
    convert(tiny(), path, keys=keys)
    with pytest.raises(ValueError, match=rf"model\.gguf.*{cause}"):
        ov.load_model(path)


def test_an_unknown_type_is_refused_by_name(path):
    write(path, "llama", {}, {"w": (np.zeros((1, 66), np.uint8), Type.IQ2_XXS)})
    with pytest.raises(ValueError, match="w has the unsupported type IQ2_XXS"):
        ov.load_model(path)


def test_a_scale_that_is_not_a_number_is_named(path):
    convert(tiny(), path, {"^output": "Q8_0"}, edit=lambda tensors: tensors["output.weight"][0].fill(255))
    with pytest.raises(ValueError, match="head: scales must be finite"):
        ov.load_model(path)


def test_a_damaged_file_gets_an_error_that_names_it(path):
    convert(tiny(), path)
    whole = path.read_bytes()

    def after(name, skip, layout, value):
        start = whole.index(name) + len(name) + skip
        return whole[:start] + struct.pack(layout, value) + whole[start + struct.calcsize(layout) :]

    cases = [(whole[:size], "truncated") for size in (4, 7, 23, 30, 400, 4000, 9000, len(whole) - 40)]
    cases += [
        (b"", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (after(b"GGUF", 0, "<I", 4), "version 4"),
        (after(b"GGUF", 0, ">I", 3), "big-endian"),
        (after(b"GGUF", 4, "<Q", 2**60), "too short for .* tensors"),
        (after(b"GGUF", 12, "<Q", 2**60), "too short for .* keys"),
        (after(b"GGUF", 20, "<Q", 2**63), "truncated or damaged"),
        (after(b"ggml.tokens", 0, "<I", 77), "unknown value type 77"),
        (after(b"ggml.tokens", 8, "<Q", 2**40), "too short for .* items of tokenizer.ggml.tokens"),
        (after(b"token_embd.weight", 0, "<I", 2**31), "dimensions"),
        (after(b"token_embd.weight", 4, "<Q", 2**62), "token_embd.weight ends at"),
        (after(b"token_embd.weight", 4, "<Q", 0), "not whole F32 blocks"),
        (after(b"token_embd.weight", 20, "<I", 999), "unsupported type 999"),
        (after(b"token_embd.weight", 24, "<Q", 32), "overlaps"),
        (after(b"token_embd.weight", 24, "<Q", 1), "multiple of 32"),
        (whole.replace(b"blk.1.attn_q", b"blk.0.attn_q"), "twice"),
    ]
    for content, cause in cases:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"model\.gguf: .*{cause}"):
            ov.load_model(path)
    with pytest.raises(FileNotFoundError, match=r"nowhere\.gguf is not a file"):
        ov.load_model("nowhere.gguf")
