"""`python -m bench.report RESULTS.json [PAGE.md]`: print the tables, and write the page with its plots.

A contender named "peer | setting" is one setting of a peer, and the peer is shown at its best.
"""

import json
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np

import octavo as ov
from bench.conftest import CEILING, OURS

# table -> (heading, what its figures are)
TABLES = {
    "decode": (
        "Whole models: decode",
        "Greedy tokens/s. Unless a row says otherwise, Octavo has its default format, llama.cpp runs Q8_0, "
        "CTranslate2 int8 and transformers float32. In the row of Q4_K_M, both run that file. The "
        "ceiling is the read bandwidth over the size of Octavo's weights.",
    ),
    "prefill": ("Whole models: prefill", "Prompt tokens/s."),
    "sampling": (
        "Whole models: sampling",
        "Tokens/s of SmolLM2-135M without speculation, beside plain greedy decoding. The rows with `top_p` "
        "are at a temperature of 0.8.",
    ),
    "speculation": (
        "Speculation",
        "Tokens/s after the first, beside `speculate=False`. Each round is another prompt. Every other table "
        "has speculation and reuse off.",
    ),
    "reuse": ("Prefix reuse", "First tokens of a chat's next turn a second, beside `reuse_bytes=0`."),
    "accuracy": (
        "Whole models: accuracy",
        "Mean KL from transformers in float32, over 512 tokens of `tests/data/reference.txt`. Lower is "
        "better.",
    ),
    "one row": (
        "`linear`, one row",
        "Billions of weights a second, out of cache; for int8 codes that is GB/s. Octavo has groups of 64 "
        "unless marked. Each ceiling is the read bandwidth, less the share that goes to scales.",
    ),
    "batches": ("`linear`, small batches", "GFLOP/s, weights out of cache."),
    "many rows": ("`linear`, large batches", "GFLOP/s of the whole public call."),
    "widths": (
        "`linear`, one row, by width",
        'Billions of weights a second at 4096 x 4096, out of cache. Octavo has `precision="int8"` and the '
        "format that models get: rotated, in groups of 64, with float16 scales.",
    ),
    "byte activations": (
        "`linear`, 8-bit activations",
        "GFLOP/s of the whole call at m = 512 and 4096 x 4096, rotation and rounding included, in that "
        'format. "fast" is Octavo with 16-bit activations and no rotation. A row of another instruction set '
        "is the same processor under `NUMBA_CPU_NAME`.",
    ),
    "experts": (
        "`grouped_linear`",
        "8 of 128 experts of 1536 x 2048 in that format, out of cache, with gates.",
    ),
    "decode attention": (
        "Decode attention",
        "Calls/s for 32 query and 8 key heads of 128, on a float16 cache that is out of the CPU's. PyTorch "
        "is at the best of float32, bfloat16 and float16, with and without the grouped heads folded into "
        "the query axis.",
    ),
    "prefill attention": ("Causal prefill attention", "GFLOP/s for the same heads, in float32."),
    "options": ("Attention options", "Decode calls/s, beside the plain call on a contiguous float16 cache."),
    "int8 cache": (
        "An int8 cache",
        "Octavo is an int8 cache with integer products. Attention has the heads of the tables above, and "
        "its prefill includes the append.",
    ),
    "serving": ("Serving", "Tokens/s in all. The queued requests run on SmolLM2-135M."),
    "quantize": (
        "Quantize and permute",
        "Millions of weights a second, for 4096 x 4096 float16 with a scale per row. Paddle's "
        "`weight_quantize` uses one thread, and does not search int4 scales.",
    ),
    "pytorch": (
        "PyTorch and transformers",
        "Eager models with Octavo's layers, attention and cache, beside the same models in floats, and under "
        "torchao's int8 weight-only without `torch.compile`. Octavo is in float32 unless marked.",
    ),
    "overhead": ("A tiny call from Python", "Thousands of calls a second."),
    "alternating": (
        "Alternating with NumPy",
        "Pairs of a `linear` and a NumPy product a second, at the default thread count and at the best "
        "lower one.",
    ),
    "start": ("Starting up", "Seconds."),
    "memory": ("Peak memory", "MB."),
}
LOWER_IS_BETTER = ("accuracy", "start", "memory")
PACKAGES = (
    "numba",
    "numpy",
    "torch",
    "onnxruntime",
    "llama-cpp-python",
    "ctranslate2",
    "transformers",
    "paddlepaddle",
)


def at_their_best(rates, table):
    pick, settings = min if table in LOWER_IS_BETTER else max, {}
    for name, rounds in rates.items():
        settings.setdefault(name.partition(" | ")[0], []).append(np.array(rounds))
    return {name: pick(candidates, key=np.median) for name, candidates in settings.items()}


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1e}" if 0 < value < 0.1 else f"{value:.3g}"


def cell(name, rates, winner):
    """A median; and beside anything but Octavo, the median of Octavo's ratio to it within each round."""
    if name not in rates:
        return ""
    median = np.median(rates[name])
    shown = f"**{figure(median)}**" if name == winner else figure(median)
    if name.startswith(OURS):
        low, high = np.percentile(rates[name], [25, 75])
        return shown + (f" ±{(high - low) / 2 / median:.0%}" if len(rates[name]) > 1 else "")
    if name.startswith(CEILING):
        return f"{shown} ({np.median(rates[name.replace(CEILING, OURS)] / rates[name]):.0%})"
    return f"{shown} ({np.median(rates[OURS] / rates[name]):.2f}x)"


def winner_of(table, rates):
    """The best contender of a row, if it has two or more. A ceiling does not contend."""
    medians = {name: np.median(rounds) for name, rounds in rates.items() if not name.startswith(CEILING)}
    return (min if table in LOWER_IS_BETTER else max)(medians, key=medians.get) if len(medians) > 1 else None


def markdown(table, rows):
    names = list(dict.fromkeys(name for rates in rows.values() for name in rates))
    names.sort(key=lambda name: (not name.startswith(OURS), name.startswith(CEILING)))
    lines = [["", *names], ["---", *["---:"] * len(names)]]
    for row, rates in rows.items():
        lines.append([row, *(cell(name, rates, winner_of(table, rates)) for name in names)])
    heading, about = TABLES[table]
    return f"## {heading}\n\n{about}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(tables, path):
    import matplotlib.pyplot as plt

    _, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    by_m = {1: {name: 2 * rounds for name, rounds in tables["one row"]["4096 x 4096"].items()}}
    for row, rates in (tables["batches"] | tables["many rows"]).items():
        if row.startswith("4096 x 4096"):
            by_m[int(row.rpartition(" ")[2])] = rates
    for name in (OURS, "ONNX Runtime", "NumPy float32", "torch int8"):
        left.plot(list(by_m), [np.median(rates[name]) for rates in by_m.values()], "o-", label=name)
    left.plot([1, 8], np.median(by_m[1][CEILING]) * np.array([1, 8]), "k--", label="memory ceiling")
    left.set(xscale="log", yscale="log", xlabel="rows, m", ylabel="GFLOP/s", title="linear, 4096 x 4096")
    left.legend()
    for name, kl in tables["accuracy"]["SmolLM2-135M"].items():
        point = kl[0], np.median(tables["decode"]["SmolLM2-135M"][name])
        right.plot(*point, "o", color="C0" if name.startswith(OURS) else "gray")
        right.annotate(name, point, xytext=(0, 7), textcoords="offset points", ha="center")
    right.margins(0.15)
    right.set(
        xscale="log",
        ylim=(0, None),
        xlabel="mean KL from float32",
        ylabel="decode tokens/s",
        title="SmolLM2-135M",
    )
    right.tick_params(axis="x", which="minor", labelbottom=False)
    plt.savefig(path, dpi=90)


def introduction(results):
    from octavo.core.cpu.target import instruction_set

    def installed(package):
        try:
            return f"{package} {version(package)}"
        except PackageNotFoundError:
            return f"no {package}"

    cpu = results["machine_info"]["cpu"]["brand_raw"]
    return (
        "# Benchmarks\n\n"
        f"`make bench` writes this page. These figures are from {ov.get_num_threads()} threads of an {cpu} "
        f"({instruction_set()}), with {', '.join(map(installed, PACKAGES))}.\n\n"
        "Each whole-model engine has a process of its own. "
        "Contenders are checked, then take turns on the same threads for several rounds, and each peer is "
        "shown at its best setting. A figure is a median, and ± is half the interquartile range. In "
        "brackets is the median, over the rounds, of Octavo's figure divided by that column's. Bold marks "
        "the best of a row. On a shared machine, the read bandwidth can change by half from one minute to "
        "the next, so compare figures within a row and not between rows. "
        "[Performance](performance.md) explains them, and [Accuracy](accuracy.md) has KL against bytes.\n\n"
        "![Speed by batch size, and speed against accuracy](benchmarks.png)\n"
    )


def main(source, page=None):
    results, tables = json.loads(Path(source).read_text()), {}
    for info in (benchmark["extra_info"] for benchmark in results["benchmarks"]):
        tables.setdefault(info["table"], {})[info["row"]] = at_their_best(info["rates"], info["table"])
    text = "\n".join(markdown(table, tables[table]) for table in TABLES if table in tables)
    print(text)
    if page is not None:
        Path(page).write_text(f"{introduction(results)}\n{text}")
        plot(tables, Path(page).with_suffix(".png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
