"""`python -m bench.accuracy [PATTERN]`: measure KL against bytes, print a table, and draw docs/accuracy.png.

Only the rows that match the regular expression are measured. The others come from earlier runs.
"""

import argparse
import json
import re
import shutil
import time
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from transformers import AutoTokenizer

import octavo as ov
from bench import peers
from bench.gguf_files import CACHE, gguf_file
from tests.models import GPT2, REFERENCE_TEXT, SMOLLM, mean_kl, reference_logits

ROOT = Path(__file__).parent.parent
LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEXTS = (REFERENCE_TEXT, ROOT / "LICENSE")
TOKENS = 512
FIGURES = CACHE / "accuracy.json"
LLAMA_CPP = ("Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
OURS = {
    SMOLLM: [*({"budget": bits} for bits in (5.2, 6.1, 8.5)), {}, {"bits": 4}, {"bits": 8}],
    LARGER: [{"budget": 4.9}, {}],
    GPT2: [{"budget": 8.5}, {}, {"bits": 8}],
}


def short(name):
    return name.rpartition("/")[2].removesuffix("-Instruct")


@cache
def truths(name):
    """For each text, its first tokens and what transformers makes of them in float32."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    found = []
    for text in TEXTS:
        ids = tokenizer(" ".join(text.read_text("utf-8").split())).input_ids[:TOKENS]
        path = CACHE / f"{short(name)}-{text.stem}-logits.npy"
        if not path.exists():
            np.save(path, reference_logits(name, ids))
        found.append((ids, np.load(path)))
    return found


def divergences(name, engine):
    return [mean_kl(truth, engine.logits(ids)) for ids, truth in truths(name)]


def budget_folder(name, budget):
    """Where the model is kept once it has been calibrated."""
    return CACHE / f"{short(name)}-budget-{budget}"


def measure_ours(name, options, reuse):
    """A model with a budget is saved, and `reuse` opens that instead of calibrating again."""
    folder = budget_folder(name, options.get("budget"))
    if reuse and folder.exists():
        model = ov.load_model(folder)
        return {"bytes": model.nbytes, "kl": divergences(name, model)}
    start = time.process_time()
    model = ov.load_model(name, **options)
    seconds = time.process_time() - start
    if "budget" in options:
        shutil.rmtree(folder, ignore_errors=True)
        ov.Executor(model).save(folder)
    return {"bytes": model.nbytes, "kl": divergences(name, model), "seconds": seconds}


def measure_llama_cpp(name, recipe):
    """Its bytes are those of the tensors alone, as ours are."""
    path = gguf_file(name, recipe, ov.get_num_threads())
    nbytes = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)
    return {"bytes": nbytes, "kl": divergences(name, peers.LlamaCpp(path, flash=True))}


def rows(reuse):
    """(model, row, a function that measures it)."""
    for name, variants in OURS.items():
        for options in variants:
            label = ", ".join(f"{key}={value}" for key, value in options.items()) or "default"
            yield short(name), f"Octavo {label}", lambda n=name, o=options: measure_ours(n, o, reuse)
        for recipe in LLAMA_CPP if name != GPT2 else ():
            yield short(name), f"llama.cpp {recipe}", lambda n=name, r=recipe: measure_llama_cpp(n, r)


def table(figures):
    lines = [
        "| Model | Weights | MB | KL | KL, second text | CPU seconds to load |",
        "|---|---|---:|---:|---:|---:|",
    ]
    for model, measured in figures.items():
        for row, found in sorted(measured.items(), key=lambda item: item[1]["bytes"]):
            seconds = f"{found['seconds']:.0f}" if "seconds" in found else ""
            cells = [
                model,
                row,
                f"{found['bytes'] / 1e6:,.1f}",
                *(f"{kl:#.2g}" for kl in found["kl"]),
                seconds,
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(figures, path):
    import matplotlib.pyplot as plt

    _, panels = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
    series = {  # how the rows begin, and then their colour, the line between them, and where their labels go
        "llama.cpp ": ("llama.cpp", "gray", "s--", (0, 7), "center"),
        "Octavo budget=": ("Octavo, by budget in bits a weight", "C0", "o-", (-6, -9), "right"),
        "Octavo default": ("Octavo, uncalibrated default", "C1", "D", (0, 0), "left"),
    }
    for panel, model in zip(panels, map(short, (SMOLLM, LARGER)), strict=True):
        for prefix, (label, colour, style, offset, side) in series.items():
            points = sorted(
                (found["bytes"] / 1e6, found["kl"][0], row.removeprefix(prefix))
                for row, found in figures.get(model, {}).items()
                if row.startswith(prefix)
            )
            panel.plot([p[0] for p in points], [p[1] for p in points], style, color=colour, label=label)
            for size, kl, text in points:
                place = (-4, -14) if text == "Q4_0" else offset  # it would run into its neighbour's
                panel.annotate(text, (size, kl), place, textcoords="offset points", color=colour, ha=side)
        panel.margins(0.13)
        panel.grid(alpha=0.3)
        panel.set(yscale="log", xlabel="MB", ylabel="mean KL from float32 (lower is better)", title=model)
    panels[0].legend(loc="lower left")
    plt.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='such as "135M Octavo budget"')
    parser.add_argument("--reuse", action="store_true", help="open the models that earlier runs calibrated")
    args = parser.parse_args()
    CACHE.mkdir(parents=True, exist_ok=True)

    def kept():
        return json.loads(FIGURES.read_text()) if FIGURES.exists() else {}

    for model, row, measure in rows(args.reuse):
        if re.search(args.pattern, f"{model} {row}"):
            found = measure()
            print(model, row, found, flush=True)
            figures = kept()
            figures.setdefault(model, {}).setdefault(row, {}).update(found)
            FIGURES.write_text(json.dumps(figures, indent=1))
    print(table(kept()))
    plot(kept(), ROOT / "docs" / "accuracy.png")


if __name__ == "__main__":
    main()
