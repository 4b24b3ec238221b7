"""Check an attention kernel, and say what is wrong with it."""

from __future__ import annotations

import argparse
import functools
from typing import Any

from rich.console import Console

from tilewise.conformance.checker import rerun
from tilewise.conformance.checker.config import read_config, read_project
from tilewise.conformance.checker.opening import open_kernel
from tilewise.conformance.checker.run import run_check
from tilewise.conformance.checker.settings import KEYS, read_keys, split_keys
from tilewise.conformance.reports import terminal
from tilewise.conformance.reports.files import check_paths, write_reports
from tilewise.conformance.running.allocator import keep_freed_memory
from tilewise.conformance.targets.declaration import Q_DTYPES
from tilewise.reference.budget.precision import PRECISIONS
from tilewise.reference.contract.formats import ALL_DTYPES
from tilewise.reference.contract.validate import FIRST_HEAD_DIM, MAX_HEAD_DIM

_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    """The target and its declarations."""
    add = parser.add_argument
    add("target", nargs="?", metavar="TARGET", help="file.py:function, module:function, a port or a library")
    add("--cmd", metavar='"PROGRAM ARGS"', help="check a program that speaks the runner protocol instead")
    add("--config", metavar="FILE", help="TOML with these flags as keys (default: [tool.tilewise] in pyproject.toml)")

    add = parser.add_argument_group("what the kernel takes (cases are generated inside these limits)").add_argument
    add("--dtype", dest="dtypes", action="append", choices=Q_DTYPES, help="of q; repeatable (default: all but FP8)")
    words = "a dtype that K and V may have besides that of q; repeatable"
    add("--kv-dtype", "--kv-dtypes", dest="kv_dtypes", action="append", choices=ALL_DTYPES, help=words)
    add(
        "--head-dim",
        dest="head_dims",
        action="append",
        type=int,
        metavar="N",
        help="repeatable (default: any up to --max-head-dim)",
    )
    words = f"the largest head size, up to {MAX_HEAD_DIM} (default: {FIRST_HEAD_DIM})"
    add("--max-head-dim", type=int, metavar="N", help=words)
    words = "a Dv, if those differ from the head sizes; repeatable"
    add("--value-dim", dest="value_dims", action="append", type=int, metavar="N", help=words)
    words = "only one scale for each sequence and KV head, or for each tensor (default: any)"
    add("--scales", choices=("any", "head", "tensor"), help=words)
    add(
        "--option",
        dest="options",
        action="append",
        metavar="NAME",
        help="repeatable (default: what its signature takes)",
    )
    add("--no-options", dest="options", action="store_const", const=[], help="try no option, whatever its signature")
    add("--length-multiple", type=int, metavar="N", help="only lengths that are multiples of N")
    add("--max-length", type=int, metavar="N", help="only lengths up to N")
    add("--contiguous", **_SWITCH, help="only contiguous inputs")
    add("--equal-lengths", **_SWITCH, help="only Nq = Nk")
    add("--equal-heads", **_SWITCH, help="only Hq = Hkv")
    add("--equal-dims", **_SWITCH, help="only Dv = D")
    add("--packed", **_SWITCH, help="it also takes packed sequences, with cu_seqlens_q and cu_seqlens_k")
    add("--always", action="append", metavar="OPTION", help="only calls with this option, or packed ones; repeatable")
    add("--max-queries", type=int, metavar="N", help="only Nq up to N, such as 1 for decoding")
    add("--batch", type=int, metavar="N", help="only N sequences")
    add("--heads", type=int, metavar="N", help="only Hq = N")
    add("--kv-heads", type=int, metavar="N", help="only Hkv = N")
    add("--queries", type=int, metavar="N", help="only Nq = N")
    add("--keys", type=int, metavar="N", help="only Nk = N")
    add("--page-size", type=int, metavar="N", help="only pages of N keys")

    add = parser.add_argument_group("how it is called").add_argument
    add("--convention", metavar="NAME", help="whose way of calling it follows (default: what its signature shows)")
    add("--arrays", choices=("numpy", "torch", "jax"), help="the library of its arrays (default: numpy)")
    add("--device", help="where they live, such as cuda")
    add("--layout", choices=("bhnd", "bnhd"), help="the axes of q, k, v and out; lse stays [B, H, N] (default: bhnd)")
    add("--rename", action="append", metavar="OPTION=NAME", help="its name for an option, such as causal=is_causal")
    add(
        "--backward", nargs="?", const=True, metavar="FUNCTION", help="judge gradients: by autograd, or module:function"
    )
    add("--causal-align", choices=("bottom-right", "top-left"), help="its default q_offset (default: bottom-right)")
    add("--lse-base", choices=("e", "2"), help="the base of its lse (default: e)")
    add("--empty-row", choices=("zero", "any"), help="what a row with no visible key gives (default: zero)")
    words = "whose random bits its dropout has (default: found by a trial call)"
    add("--dropout-stream", choices=("tilewise", "own"), help=words)
    words = "it ignores the pages before its window; assumed, but not of a runner that lists no extended option"
    add("--freed-pages", action=argparse.BooleanOptionalAction, help=words)
    add("--timeout", type=float, metavar="SECONDS", help="how long one call may take (default: 60)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 conforms, 1 does not, 2 the check could not run or would prove too little."
    add_target_arguments(parser)
    add = parser.add_argument_group("the run").add_argument
    add("--quick", **_SWITCH, help="only a few cases of each family")
    add(
        "--time-limit", type=float, metavar="SECONDS", help="run the most telling cases first, and stop after this long"
    )
    add("--case", dest="cases", action="append", metavar="GLOB", help="only these ids or families; repeatable")
    add("--strict", **_SWITCH, help="let failures in the strict tier change the exit status")
    add("--require", dest="requires", action="append", metavar="OPTION", help="fail if it is unsupported; repeatable")
    add("--seed", type=int, metavar="N", help="the seed of the inputs (default: a fresh one)")
    add("--precision", choices=PRECISIONS, help="coarse and tf32 allow more rounding, and prove less (default: fused)")
    for flag, form in (("--json", "JSON"), ("--junit", "JUnit XML"), ("--html", "HTML")):
        add(flag, metavar="FILE", help=f"also write the report as {form}")


def keys_from(args: argparse.Namespace) -> dict[str, Any]:
    """The checked keys of the config file, overridden by the flags."""
    if args.target is None and args.cmd is None and isinstance(args.backward, str):
        args.target, args.backward = args.backward, True  # `--backward TARGET`
    flags = {key: value for key, value in vars(args).items() if key in KEYS}
    return (read_project() if args.config is None else read_config(args.config)) | read_keys(flags, "the command line")


def run(args: argparse.Namespace) -> int:
    values = keys_from(args)
    settings, declared = split_keys(values)
    check_paths(settings.reports)
    keep_freed_memory()
    words = [args.target] if args.cmd is None else ["--cmd", args.cmd]
    words += ["--config", args.config] if args.config else []  # or a pyproject.toml would take its place
    log = Console(stderr=True)
    with (
        terminal.progress_bar(log) as progress,
        open_kernel(args.target, args.cmd, declared, settings.precision) as (target, claims),
    ):
        report = run_check(
            target,
            settings,
            claims,
            rerun=functools.partial(rerun.in_shell, words, values),
            progress=progress,
            announce=functools.partial(terminal.show_early, log),
        )
    console = Console(stderr="/dev/stdout" in settings.reports.values())
    if not console.is_terminal:
        console.width = terminal.WIDTH
    try:
        write_reports(report, settings.reports)  # first, since the terminal may be a pipe that nobody reads
    finally:
        # Not through the console's own file: on a broken pipe it exits with 1, which here is a verdict.
        with console.capture() as shown:
            terminal.show(report.screen, console)
        console.file.write(shown.get())
    return 130 if report.interrupted else report.exit_status
