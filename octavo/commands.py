"""What each command of `octavo` does. Results go to stdout, and all else to stderr. Only rank 0 prints."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from octavo.checkpoints.checkpoint import Checkpoint
from octavo.checkpoints.recipe import Recipe, choose_recipe
from octavo.checkpoints.saving import new_folder, quantize_checkpoint
from octavo.checkpoints.text import Vocabulary
from octavo.core import checks
from octavo.core.cpu.count import MAX_THREADS, set_num_threads
from octavo.engine import evaluate as evaluation
from octavo.engine.answers import checked_stops
from octavo.engine.calibration import fitted_weights, needs_samples
from octavo.engine.choosing import searches_of
from octavo.engine.loading import load_model
from octavo.engine.model import Model, engine_of
from octavo.engine.plan import make_plan
from octavo.engine.progress import with_progress
from octavo.engine.ranks import join_ranks
from octavo.engine.request import Options
from octavo.engine.samples import checked_calibration
from octavo.engine.sampling import Sampler
from octavo.engine.steering import checked_penalty
from octavo.info import show_config
from octavo.parallel.group import world
from octavo.parallel.job import joined

LAYOUT_FLAGS = (
    "revision",
    "bits",
    "group_size",
    "kv_dtype",
    "device",
    "tensor_parallel",
    "pipeline_parallel",
)
ANSWER_FLAGS = ("temperature", "top_k", "top_p", "min_p", "seed", "repetition_penalty", "stop")
WORST_SHOWN = 5
FORGET = "/clear"


def _say(text: str, end: str = "\n", *, aside: bool = False) -> None:
    if (job := joined()) is None or job.rank == 0:
        print(text, end=end, file=sys.stderr if aside else sys.stdout, flush=True)


def _size(nbytes: float) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.1f} {name}"
    return f"{nbytes:.0f} B"


def _format(recipe: Recipe) -> str:
    if recipe.bits is None:
        return recipe.foreign or "float weights"
    if recipe.budget is not None:
        return f"a budget of {recipe.budget:g} bits a weight"
    scales = f"in groups of {recipe.group_size}" if recipe.group_size else "with a scale per row"
    kept = f" ({' and '.join(recipe.keep_int8)} in int8)" if recipe.bits < 8 and recipe.keep_int8 else ""
    return f"{'rotated ' * recipe.rotated}int{recipe.bits} {scales}{kept}"


def _calibration(op: str, args: Namespace) -> list[str] | str | None:
    if args.calibration is None:
        return None if args.no_calibration else "auto"
    if args.no_calibration:
        raise ValueError(f"{op}: --calibration cannot go with --no-calibration")
    texts = [evaluation.read_text(op, Path(file).expanduser()) for file in args.calibration]
    return checked_calibration(op, texts)


def _layout(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in LAYOUT_FLAGS}


def _load(op: str, args: Namespace) -> Model:
    if args.threads is not None:
        set_num_threads(checks.integer("--threads", "the count", args.threads, 1, MAX_THREADS))
    options = {"precision": args.precision, "budget": args.budget, "calibration": _calibration(op, args)}
    return load_model(args.model, **options, **_layout(args))


def _loads_slowly(args: Namespace) -> bool:
    """Whether loading takes minutes, which a mistake that is found only afterwards would waste."""
    return args.budget is not None or args.calibration is not None


def _outline(op: str, model: str, revision: str | None) -> evaluation.Outline:
    checkpoint = Checkpoint(op, model, revision)
    return evaluation.Outline(checkpoint.vocabulary(), checkpoint.architecture)


def _answering(op: str, args: Namespace) -> dict[str, Any]:
    """The options of an answer. They are checked now, so that they fail before a long download."""
    checks.integer(op, "max_new_tokens", args.max_new_tokens, 1)
    Sampler(op, args.temperature, args.top_k, args.top_p, args.seed, args.min_p)
    checked_penalty(op, args.repetition_penalty)
    checked_stops(op, args.stop)
    if args.temperature == 0 and (args.top_k, args.top_p, args.min_p, args.seed) != (None, 1, 0, None):
        flags = "--top-k, --top-p, --min-p and --seed"
        _say(f"octavo: {flags} need a --temperature above 0; this is greedy", aside=True)
    return {name: getattr(args, name) for name in ANSWER_FLAGS}


def generate(args: Namespace) -> None:
    """Stream a model's answer to a prompt."""
    op = "generate"
    _, ranks = join_ranks(op, args.tensor_parallel, args.pipeline_parallel)
    options = Options(args.max_new_tokens, **_answering(op, args))
    if _loads_slowly(args):
        vocabulary = _outline(op, args.model, args.revision).vocabulary
        vocabulary.encode(op, args.prompt, chat=not args.raw and vocabulary.chat_template is not None)
    engine = engine_of(_load(op, args))
    chat = not args.raw and engine.vocabulary.chat_template is not None
    (request,) = engine.order(op, args.prompt, options._replace(chat=chat)).requests
    if not args.raw and not chat:
        _say("octavo: this model has no chat template, so it continues the prompt as with --raw", aside=True)
    limits = engine.limits._replace(rows=1, capacity=request.length, chunk=len(request.prompt))
    engine.load_kernels(op, limits, searches_of([request.turn()]))  # keeps compiling out of the rates

    start = time.perf_counter()
    moments = []
    shown = False
    try:
        for event in engine.events(op, [request]):
            moments.append(time.perf_counter())
            if event.piece is not None:
                _say(str(event.piece), end="")
                shown = True
    finally:
        if shown:
            _say("")
    cut = request.completion().finish_reason == "length"  # or this raises what went wrong

    own = engine.network.streamed_bytes
    streamed = own if ranks == 1 else sum(world().exchange(own))
    count = len(request.tokens)
    report = (
        f"prompt: {len(request.prompt)} tokens, {len(request.prompt) / (moments[0] - start):.1f} tokens/s"
    )
    report += f"; answer: {count} tokens" + (" (cut by --max-new-tokens)" if cut else "")
    if len(moments) > 1:  # the first token comes with the prompt's pass
        seconds = moments[-1] - moments[0]
        bandwidth = (request.passes - 1) * streamed / seconds  # a pass may give several tokens
        report += f", {(len(moments) - 1) / seconds:.1f} tokens/s, {bandwidth / 1e9:.1f} GB/s"
    _say(report, aside=True)


def chat(args: Namespace) -> None:
    """Talk with a model: each line of input is a message."""
    op = "chat"
    rank, ranks = join_ranks(op, args.tensor_parallel, args.pipeline_parallel)
    options = _answering(op, args)
    if _loads_slowly(args):
        _check_template(op, args.model, _outline(op, args.model, args.revision).vocabulary)
    model = _load(op, args)
    _check_template(op, args.model, engine_of(model).vocabulary)
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    history: list[dict[str, str]] = []
    lines = _typed_lines()
    while True:
        line = next(lines, None) if rank == 0 else None
        if ranks > 1:
            line = world().exchange(line)[0]
        if line is None:
            return
        if line.strip() == FORGET:
            history = []
            continue
        asked = [*history, {"role": "user", "content": line}]
        kept, room = _fitted(model, system, asked, args.max_new_tokens)
        if room < 1:
            _say(f"octavo: that does not fit the context of {model.context_length} tokens", aside=True)
            continue
        if len(kept) < len(asked):
            _say("octavo: the context is full, so the oldest turns are forgotten", aside=True)
        limit = min(room, args.max_new_tokens)
        answer = _answer(op, model, [*system, *kept], Options(limit, **options), interruptible=ranks == 1)
        history = [*kept, {"role": "assistant", "content": answer}]


def _check_template(op: str, model: str, vocabulary: Vocabulary) -> None:
    if vocabulary.chat_template is None:
        raise ValueError(f"{op}: {model} has no chat template; use `octavo generate`")


def _typed_lines() -> Iterator[str]:
    """Those that are not blank. A terminal gets a prompt, and keys to edit with."""
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with suppress(ImportError):
            import_module("readline")
        _say(f"{FORGET} starts afresh, Ctrl-C ends an answer, and Ctrl-D the chat.", aside=True)
    with suppress(EOFError):
        while True:
            if (line := input("> " if interactive else "")).strip():
                yield line
    if interactive:
        _say("")


def _fitted(
    model: Model, system: list[dict[str, str]], turns: list[dict[str, str]], wanted: int
) -> tuple[list[dict[str, str]], int]:
    """The latest turns that leave room for an answer, or else only the last; and that room, in tokens."""
    while True:
        room = model.context_length - len(model.encode([*system, *turns]))
        if room >= min(wanted, model.context_length // 4) or len(turns) == 1:
            return turns, room
        turns = turns[2:]


def _answer(
    op: str, model: Model, messages: list[dict[str, str]], options: Options, interruptible: bool
) -> str:
    """Print an answer as it comes, and return what was printed."""
    engine = engine_of(model)
    order = engine.order(op, messages, options)
    pieces = []
    try:
        for piece in order.pieces(engine.events(op, order.requests)):
            pieces.append(str(piece))
            _say(pieces[-1], end="")
    except KeyboardInterrupt:
        if not (interruptible and sys.stdin.isatty()):
            raise
        return "".join(pieces)
    finally:
        _say("")
    if order.requests[0].completion().finish_reason == "length":
        _say(f"octavo: the answer was cut at {options.max_new_tokens} tokens", aside=True)
    return "".join(pieces)


def quantize(args: Namespace) -> None:
    """Write a model, quantized, as a self-contained folder."""
    op = "quantize"
    recipe = choose_recipe(op, None, args.bits, args.group_size, "auto", args.budget)
    texts = _calibration(op, args)
    checkpoint = Checkpoint(op, args.model, args.revision)
    if checkpoint.saved is not None:
        raise ValueError(f"{op}: {checkpoint.folder} was saved by Octavo; quantize the original checkpoint")
    if checkpoint.foreign:  # it is written as it is stored
        recipe = checkpoint.recipe(args.bits, args.group_size, "auto", args.budget)
    weights = None
    if needs_samples(op, checkpoint, recipe, texts):
        new_folder(op, args.out)  # so that it fails now, and not after a long calibration
        weights, recipe = fitted_weights(op, checkpoint, checkpoint.vocabulary(), recipe, texts, "cpu", True)
    progress = partial(with_progress, label="writing" if weights else "quantizing", shown=True)
    report = quantize_checkpoint(op, checkpoint, args.out, recipe, progress, weights)
    _say(f"{args.out}: {_format(recipe)}, {_size(report.bytes_before)} -> {_size(report.bytes_after)}")
    if report.errors:
        _say("largest relative errors:")
    for name, error in sorted(report.errors.items(), key=lambda item: -item[1])[:WORST_SHOWN]:
        _say(f"  {error:6.2%}  {name}")


def evaluate(args: Namespace) -> None:
    """Give a model's perplexity on a text, and its KL from another model or bit width."""
    op = "eval"
    join_ranks(op, args.tensor_parallel, args.pipeline_parallel)
    text = evaluation.read_text(op, Path(args.text).expanduser())
    if _loads_slowly(args):
        outlines = [_outline(op, args.model, args.revision)]
        if args.reference is not None:
            outlines.append(_outline(op, args.reference, None))
        evaluation.checked_text(op, outlines, text, args.tokens, args.window)
    model, reference = _load(op, args), None
    if args.reference is not None or args.reference_bits != "auto":
        truest = {"bits": args.reference_bits, "group_size": "auto", "kv_dtype": "float32"}
        truest["revision"] = None if args.reference else args.revision
        reference = load_model(args.reference or args.model, precision="exact", **_layout(args) | truest)
    scores = evaluation.evaluate(op, model, reference, text, args.tokens, args.window)
    lines = {
        "model": f"{args.model}, {_format(engine_of(model).recipe)}",
        "predicted tokens": f"{scores.predicted}",
    }
    lines["perplexity"] = f"{scores.perplexity:.4f}"
    if reference is not None:
        lines["reference"] = f"{args.reference or args.model}, {_format(engine_of(reference).recipe)}"
        lines["its perplexity"] = f"{scores.reference_perplexity:.4f}"
        lines["mean KL"] = f"{scores.mean_kl:.3e}"
        lines["same top token"] = f"{scores.same_top_token:.1%}"
    for name, value in lines.items():
        _say(f"{name + ':':18}{value}")


def plan(args: Namespace) -> None:
    """Show each rank's layers, memory and traffic, from the config alone."""
    recipe, capacity, ranks = make_plan("plan", args.model, capacity=args.capacity, **_layout(args))
    table = [
        ["rank", "layers", "heads", "kv heads", "weights", "cache", "all-reduces/token", "traffic/token"]
    ]
    for rank, r in enumerate(ranks):
        cells = [rank, f"{r.layers[0]}-{r.layers[-1]}", r.n_heads, r.n_kv_heads, _size(r.weight_bytes)]
        table.append(list(map(str, [*cells, _size(r.cache_bytes), r.reductions, _size(r.traffic_bytes)])))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    _say(f"{_format(recipe)}; {args.kv_dtype} cache for one sequence of {capacity} tokens")
    for row in table:
        _say("  ".join(map(str.rjust, row, widths)))
    memory = [r.weight_bytes + r.cache_bytes for r in ranks]
    _say(f"memory: {_size(sum(memory))} in all, {_size(max(memory))} on the fullest rank")


def compile_kernels(args: Namespace) -> None:
    """Compile the CUDA kernels, which needs no GPU."""
    import_module("octavo.compiling").report(args.arch)


def info(args: Namespace) -> None:
    """Show the versions, back ends, instruction set and threads."""
    show_config()
