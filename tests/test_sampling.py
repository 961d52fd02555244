"""Editing, choosing from and rating logits on the device, against transformers and a sort in float64."""

import numpy as np
import pytest

from octavo.core.device import Workspace, device_named
from octavo.engine.sampling import Sampler
from octavo.engine.steering import Steering
from octavo.transformer.args import DRAW
from octavo.transformer.choice import choice_steps
from octavo.transformer.logits import edit_steps, packed_edits, rating_steps, rating_words, read_ratings
from tests.compare import assert_within
from tests.models import log_softmax

ROUNDING = 1e-6  # of the total weight: how far float32 exponentials may move a boundary


def choose(backend, logits, samplers=None, uniforms=None):
    """Each row's token. The steps run twice, since a plan must leave its buffers fit for the next run."""
    device = device_named("test", backend.device)
    tokens, draws, searches = backend.put(np.zeros(len(logits), np.int32)), None, 0
    if samplers is not None:
        draws = np.array([sampler.draw(0) for sampler in samplers], DRAW)
        if uniforms is not None:
            draws["uniform"] = uniforms
        draws, searches = backend.put(draws.view(np.int32)), max(sampler.searches for sampler in samplers)
    steps = choice_steps(Workspace(device), backend.put(logits.astype(np.float32)), tokens, draws, searches)
    program = device.program(steps)
    program.run()
    first = backend.get(tokens).tolist()
    if logits.size < 100_000 or not backend.small:
        program.run()
        assert backend.get(tokens).tolist() == first
    return first


def allowed(logits, temperature, top_k, top_p, min_p, uniform, slack=ROUNDING):
    """The tokens that a full sort gives, with each boundary moved by up to `slack`."""
    logits = logits.astype(np.float32).astype(np.float64)
    ranked = np.argsort(-logits, kind="stable")[:top_k]
    if temperature == 0:
        return {ranked[0]}
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits.max()) / temperature)
    choices = [np.sort(ranked)]
    if top_p < 1:
        sums = weights[ranked].cumsum()
        fewest, most = np.searchsorted(sums, np.array([top_p - slack, top_p + slack]) * sums[-1])
        choices = [ranked[: last + 1] for last in range(fewest, most + 1)]
    found = set()
    for tokens in (tokens[weights[tokens] >= min_p] for tokens in choices):
        edges = weights[tokens].cumsum()
        low, high = np.searchsorted(edges, np.array([uniform - slack, uniform + slack]) * edges[-1], "right")
        found.update(token for token in tokens[low : high + 1].tolist() if weights[token] > 0)
    return found


def sampler_for(temperature, top_k, top_p, min_p, seed):
    return Sampler("test", temperature, top_k, top_p, seed, min_p)


def check(backend, logits, settings, uniforms=None):
    samplers = [sampler_for(*row, seed=seed) for seed, row in enumerate(settings)]
    got = choose(backend, logits, samplers, uniforms)
    if uniforms is None:
        uniforms = [np.random.default_rng(seed).random() for seed in range(len(settings))]
    for row, token, setting, uniform in zip(logits, got, settings, uniforms, strict=True):
        assert token in allowed(row, *setting, uniform), (setting, uniform)


SETTINGS = [
    (1.0, None, 1.0, 0),
    (0.0, None, 1.0, 0),
    (0.7, 40, 1.0, 0),
    (1.3, None, 0.9, 0),
    (0.8, 50, 0.95, 0),
    (4.0, 3000, 0.5, 0),
    (1e30, 2, 1.0, 0),
    (1e-300, None, 0.5, 0),
    (2.0, None, 1e-9, 0),
    (0.05, 10**9, 0.999, 0),
    (3.0, None, 1.0, 0.2),
    (3.0, 30, 1.0, 0.3),
    (3.0, None, 0.9, 0.4),
    (3.0, 100, 0.2, 0.01),
    (1.0, None, 0.99, 1.0),
]


@pytest.mark.parametrize("width", [1, 5, 16, 2048, 4099])
def test_greedy_takes_the_first_of_a_tie_and_refuses_nan(backend, rng, width):
    x = rng.integers(-9, -2, (8, width)).astype(np.float32)
    x[1, -1], x[2, 0], x[3, -1], x[4, width // 2], x[5] = 0, np.nan, np.nan, np.inf, -np.inf
    x[6, :-1], x[7, -1], x[7, 0] = -np.inf, 0.0, -0.0
    want = [x[0].argmax(), width - 1, -1, -1, -1, -1, width - 1, 0]
    assert choose(backend, x) == want
    sampled = choose(backend, x, [Sampler("test", 1.0, 3, 0.9, seed) for seed in range(8)])
    assert sampled[2:7] == want[2:7]


@pytest.mark.parametrize("width", [2, 259, 4099])
@pytest.mark.parametrize("kind", ["spread", "offset", "ties", "masked", "flat"])
def test_each_row_follows_its_own_settings(backend, rng, kind, width):
    x = rng.standard_normal((len(SETTINGS), width)) * 3
    if kind == "offset":  # as GPT-2's are: they share their leading bits
        x = x / 100 - 100
    elif kind == "ties":
        x = np.round(x / 2)
    elif kind == "masked":
        x[:, 1:][rng.random(x[:, 1:].shape) < 0.99] = -np.inf
    elif kind == "flat":
        x[...] = 0
    check(backend, x, SETTINGS)


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_the_extreme_random_numbers_stay_among_the_kept_tokens(backend, rng, uniform):
    x = np.round(rng.standard_normal((len(SETTINGS), 300)) * 4) / 4
    x[:, [0, -1]] = -np.inf
    check(backend, x, SETTINGS, [uniform] * len(SETTINGS))


@pytest.mark.parametrize("width", [128256, 600001])
def test_large_vocabularies(backend, rng, width):
    settings = SETTINGS * 3
    if backend.small:
        settings = SETTINGS[4:5] if width == 128256 else SETTINGS[:1]
    check(backend, rng.standard_normal((len(settings), width)) * 2.5, settings)


def test_a_row_is_chosen_as_if_alone(backend, rng):
    x = rng.standard_normal((len(SETTINGS), 700))
    together, alone = ([sampler_for(*row, seed=1) for row in SETTINGS] for _ in range(2))
    want = [choose(backend, row[None], [sampler])[0] for row, sampler in zip(x, alone, strict=True)]
    assert choose(backend, x, together) == want


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1.0, None, 1.0, 0.0),
        (0.5, None, 1.0, 0.0),
        (1.0, 2, 1.0, 0.0),
        (1.0, 100, 0.7, 0.0),
        (1.0, 3, 0.7, 0.0),
        (0.5, None, 0.7, 0.0),
        (1.0, None, 1.0, 0.3),
        (0.5, None, 1.0, 0.3),
        (1.0, 4, 1.0, 0.55),
        (1.0, None, 0.95, 0.3),
        (1.0, None, 0.7, 0.3),  # with min-p first, top-p would keep only two
    ],
)
def test_sampling_follows_transformers_distribution(backend, temperature, top_k, top_p, min_p):
    """Evenly spaced numbers in place of random ones give each token its share, to within one draw."""
    import torch
    import transformers

    draws = 20 if backend.small else 4000
    logits = np.log(np.array([1, 8, 1, 2, 5, 4], np.float32)) + 50
    logits[2] = -np.inf
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or 6),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    share = warpers(None, torch.tensor(logits[None]).double()).softmax(-1)[0].numpy()
    samplers = [sampler_for(temperature, top_k, top_p, min_p, seed=0)] * draws
    tokens = choose(backend, np.tile(logits, (draws, 1)), samplers, (np.arange(draws) + 0.5) / draws)
    assert_within(np.bincount(tokens, minlength=6) / draws, share, (share > 0) / draws)


@pytest.mark.parametrize("width", [1, 259, 4099])
def test_biases_and_penalties_give_transformers_bits(backend, rng, width):
    import torch
    import transformers

    x = (rng.standard_normal((5, width)) * 3).astype(np.float32)
    want = x.copy()
    edits = []
    for row, (penalty, biased) in enumerate([(1.3, 0), (1.0, 0), (0.6, 300), (1.0, 7), (2.0, 1)]):
        ids = [width - 1, *rng.integers(0, width, 700).tolist()]
        bias = {token: rng.normal(0, 4) for token in rng.integers(0, width, biased).tolist()}
        edits.append(Steering("test", width, ids[:500], penalty, bias, None).edits(ids[500:]))
        processors = (
            [transformers.SequenceBiasLogitsProcessor({(t,): b for t, b in bias.items()})] if bias else []
        )
        processors.append(transformers.RepetitionPenaltyLogitsProcessor(penalty))
        want[row] = transformers.LogitsProcessorList(processors)(torch.tensor([ids]), torch.tensor(x[[row]]))
    device = device_named("test", backend.device)
    logits, out = backend.put(x), backend.put(np.zeros_like(x))
    device.run(edit_steps(device, logits, backend.put(packed_edits(edits)), out))
    np.testing.assert_array_equal(backend.get(out), want)
    np.testing.assert_array_equal(backend.get(logits), x)


@pytest.mark.parametrize(("width", "top"), [(1, 1), (5, 5), (259, 0), (259, 20), (9001, 3)])
def test_log_probabilities_and_the_likeliest_tokens(backend, rng, width, top):
    x = (rng.standard_normal((8, width)) * 4).astype(np.float32)
    x[1] = np.round(x[1] / 8)  # ties, and zeros of both signs
    x[2] -= 100
    x[3, 1:] = -np.inf
    x[4] = np.sort(x[4])
    x[5, -1], x[6, 0], x[7] = np.nan, np.inf, -np.inf
    tokens = np.array([0, width - 1, width // 2, 0, 0, -1, 0, 0], np.int32)
    device = device_named("test", backend.device)
    out = backend.put(np.zeros((8, rating_words(top)), np.int32))
    device.run(rating_steps(device, backend.put(x), backend.put(tokens), top, out))
    got = read_ratings(backend.get(out))
    ids = np.column_stack([tokens, np.argsort(-x, kind="stable")[:, :top]])[:5]
    want = np.take_along_axis(log_softmax(x[:5]), ids, axis=1)
    np.testing.assert_array_equal(got.tokens[:5], ids)
    np.testing.assert_allclose(got.logprobs[:5], want, rtol=0, atol=2e-6, equal_nan=False)
    assert np.isnan(got.logprobs[5:]).all()
