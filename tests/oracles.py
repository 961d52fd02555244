"""What each operation means, in plain float64 NumPy. Nothing here comes from the product."""

import math

import numpy as np


def f64(array):
    return np.asarray(array).astype(np.float64)


def dense(codes, scales, group_size):
    k = codes.shape[1]
    return f64(codes) * np.repeat(f64(scales), group_size or k, axis=1)[:, :k]


def gelu(x):
    return x / 2 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2))


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def activate(y, name):
    if curve := {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}.get(name):
        gate, up = np.split(y, 2, axis=-1)
        return activate(gate, curve) * up
    return {
        None: lambda x: x,
        "relu": lambda x: np.maximum(x, 0),
        "gelu": gelu,
        "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        "silu": silu,
    }[name](y)


def norm(x, weight=None, bias=None, eps=1e-5, centred=False):
    x = f64(x)
    if centred:
        x = x - x.mean(-1, keepdims=True)
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    return y * (1 if weight is None else f64(weight)) + (0 if bias is None else f64(bias))


def rotate(x, positions, dim, theta=10000.0, interleaved=False):
    """x is (tokens, heads, head_dim); each pair is a complex number."""
    x = f64(x)
    real, imaginary = (
        (slice(0, dim, 2), slice(1, dim, 2)) if interleaved else (slice(dim // 2), slice(dim // 2, dim))
    )
    angles = np.asarray(positions)[:, None, None] / theta ** (2 * np.arange(dim // 2) / dim)
    z = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x


def attend(
    q, k, v, *, causal=False, scale=None, window=None, softcap=None, mask=None, slopes=None, sinks=None
):
    """One sequence: q is (queries, heads, dim), and mask (heads, queries, keys)."""
    q, k, v = f64(q), f64(k), f64(v)
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * (q.shape[2] ** -0.5 if scale is None else scale)
    age = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if slopes is not None:
        scores = scores - f64(slopes)[:, None, None] * abs(age)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + f64(mask)
    if causal:
        scores = np.where((age >= 0) & (age < (window or np.inf)), scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    if sinks is not None:
        lse = np.logaddexp(lse, f64(sinks)[:, None])
    weights = np.exp(scores - np.where(np.isinf(lse), 0, lse)[..., None])
    return (weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2), lse.T


def layers(x, weights, *, n_heads, n_kv_heads, norm_kind="rms", eps=1e-5, pre_norm=True, residual_scale=1.0,
           activation="swiglu", rope_dim=None, **options):  # fmt: skip
    """One sequence, (tokens, width), through layers of dense weights."""

    def project(x, w, name):
        return x @ f64(w[name]).T + f64(w.get(f"{name}_bias", 0))

    def normed(x, w, name):
        return norm(x, w.get(name), w.get(f"{name}_bias"), eps, norm_kind == "layer")

    def attention(x, w):
        qkv = project(x, w, "qkv").reshape(len(x), n_heads + 2 * n_kv_heads, -1)
        q, k, v = np.split(qkv, [n_heads, n_heads + n_kv_heads], axis=1)
        if "q_norm" in w:
            q, k = normed(q, w, "q_norm"), normed(k, w, "k_norm")
        if rope_dim:
            q, k = (rotate(part, np.arange(len(x)), rope_dim) for part in (q, k))
        return project(attend(q, k, v, **options)[0].reshape(len(x), -1), w, "out")

    def feed_forward(x, w):
        return project(activate(project(x, w, "up"), activation), w, "down")

    x = f64(x)
    for w in weights:
        for sublayer, name in ((attention, "attn_norm"), (feed_forward, "ffn_norm")):
            if pre_norm:
                x = residual_scale * x + sublayer(normed(x, w, name), w)
            else:
                x = normed(residual_scale * x + sublayer(x, w), w, name)
    return x
