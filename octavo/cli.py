"""The `octavo` command: its arguments, and how it ends. What each command does is in `commands`."""

import argparse
import io
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from octavo import __version__, commands
from octavo.attention.rows import CACHE_DTYPES
from octavo.core.dtypes import PRECISIONS
from octavo.parallel.job import joined

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_HELP = "a folder, a GGUF file, or a name on the Hugging Face hub"
BITS = {"8": 8, "6": 6, "5": 5, "4": 4, "float": None}
GROUP_SIZES = {"16": 16, "32": 32, "64": 64, "128": 128, "row": None}
FAILED, MISUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141  # the last two as a shell reports those signals
RANK_0_HEAD_START = 1.0  # seconds


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISUSED, f"octavo: error: {message} (see {self.prog} --help)\n")


def _choice(options: Mapping[str, Any]) -> dict[str, Any]:
    """A flag whose words stand for other values. Left out, it is "auto"."""

    def convert(word: str) -> Any:
        if word not in options and word != "auto":
            raise argparse.ArgumentTypeError(f"must be one of {', '.join(options)}; got {word!r}")
        return options.get(word, word)

    return {"type": convert, "default": "auto", "metavar": "{" + ",".join(options) + "}"}


def _add_format(add: Callable[..., Any]) -> None:
    add("--revision", metavar="REV", help="of a model on the hub: a branch, a tag or a commit")
    add("--bits", **_choice(BITS), help="of a weight (default: as saved, or 8 and rotated)")
    add("--group-size", **_choice(GROUP_SIZES), help="weights that share a scale (default: as saved, or 64)")


def _add_budget(add: Callable[..., Any]) -> None:
    add(
        "--budget", type=float, metavar="BITS", help="mean bits a weight; Octavo chooses each matrix's format"
    )
    add(
        "--calibration",
        action="append",
        metavar="FILE",
        help="text to fit the rounding to; may be repeated (default: with a budget, the model's own)",
    )
    add("--no-calibration", action="store_true", help="round plainly")


def _add_placement(add: Callable[..., Any]) -> None:
    add("--kv-dtype", choices=CACHE_DTYPES, default="float16", help="of the cache (default: %(default)s)")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: %(default)s)")
    add("--tensor-parallel", type=int, default=1, metavar="T", help="ranks that share each layer")
    add("--pipeline-parallel", type=int, default=1, metavar="P", help="stages; needs mpiexec -n T*P to run")


def _add_running(add: Callable[..., Any]) -> None:
    _add_format(add)
    _add_budget(add)
    _add_placement(add)
    add("--precision", choices=("auto", *PRECISIONS), default="auto", help="of the products (default: auto)")
    add("--threads", type=int, metavar="N", help="of each rank (default: its share of the cores)")


def _add_answering(add: Callable[..., Any], max_new_tokens: int) -> None:
    add("--model", default=DEFAULT_MODEL, help=f"{MODEL_HELP} (default: %(default)s)")
    add("--max-new-tokens", type=int, default=max_new_tokens, metavar="N", help="(default: %(default)s)")
    add("--temperature", type=float, default=0.0, metavar="T", help="(default: 0, which is greedy)")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample among the likeliest that add up to P")
    add("--min-p", type=float, default=0.0, metavar="P", help="drop those under P times the likeliest")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--repetition-penalty", type=float, default=1.0, metavar="R", help="above 1, tokens repeat less")
    add("--stop", action="append", metavar="TEXT", help="end the answer before TEXT; may be repeated")
    _add_running(add)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="octavo", description="Run language models on quantized weights.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"octavo {__version__}")
    parser.set_defaults(run=lambda _: parser.print_help())
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], None]) -> Callable[..., Any]:
        subparser = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    add = command("generate", commands.generate)
    add("prompt", metavar="PROMPT")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    _add_answering(add, max_new_tokens=256)

    add = command("chat", commands.chat)
    add("--system", metavar="TEXT", help="a system prompt")
    _add_answering(add, max_new_tokens=1024)

    add = command("quantize", commands.quantize)
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("out", metavar="OUT", help="a new folder")
    _add_format(add)
    _add_budget(add)

    add = command("eval", commands.evaluate)
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--text", required=True, metavar="FILE", help="plain text, in UTF-8")
    add("--tokens", type=int, metavar="N", help="use only the first N tokens")
    add("--window", type=int, metavar="N", help="tokens of context, at most (default: 512)")
    add("--reference", metavar="MODEL", help="also give the KL from this model")
    add("--reference-bits", **_choice(BITS), help="the reference's; alone, it compares MODEL with itself")
    _add_running(add)

    add = command("plan", commands.plan)
    add("model", metavar="MODEL", help=f"a config.json, {MODEL_HELP}")
    add("--capacity", type=int, metavar="N", help="tokens in the cache (default: the context, up to 4096)")
    _add_format(add)
    _add_placement(add)

    add = command("compile", commands.compile_kernels)
    add("--arch", required=True, nargs="+", action="extend", metavar="sm_NN", help="GPU architectures")

    command("info", commands.info)
    return parser


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    words = " ".join(str(error).split())
    explained = isinstance(error, ValueError | TypeError | OSError | RuntimeError | ImportError)
    return words if explained and words else f"{type(error).__name__}: {words}".removesuffix(": ")


def _end(status: int, message: str | None) -> int:
    """Under MPI this ends the whole job. Rank 0 speaks first, so that a failure of all is told once."""
    job = joined()
    if job is not None and job.rank:
        time.sleep(RANK_0_HEAD_START)
        message = message and f"{message} (on rank {job.rank})"
    if message:
        print(f"octavo: {message}", file=sys.stderr)
    if job is not None and job.size > 1:
        job.abort(status)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Python's development mode (-X dev) shows tracebacks."""
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the terminal cannot spell
    try:
        args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _end(INTERRUPTED, "interrupted")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return _end(PIPE_CLOSED, None)
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        return _end(FAILED, f"error: {_cause(error)}")
    return 0
