"""`fs-migrate plan`: show what a wrap policy costs each rank, before any GPU is booked."""

import argparse
import re
from typing import TYPE_CHECKING

from codemods.cli import EXIT_DONE, EXIT_ERROR
from codemods.cli.terminal import Palette, clean, print_error

if TYPE_CHECKING:
    from fs_compat.plan.costs import Plan
    from fs_compat.policies import Policy

_OPTIMIZER_SLOTS = {"adam": 2, "momentum": 1, "sgd": 0}
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_EXAMPLES = r"""examples:
  fs-migrate plan distilbert/distilgpt2 --ranks 8
  fs-migrate plan models.coatnet:build --ranks 64 --class Stem MBConv AttentionBlock
  fs-migrate plan train.py:build --ranks 512 --name 'layers\.\d+' --min-params 50M --mixed-precision bfloat16"""


def _count(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?(?:e[0-9]{1,2})?)([kmb]?)", text.lower().replace("_", ""))
    if not match or (count := float(match[1]) * _SUFFIXES[match[2]]) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of at least 1, such as 5000000, 5e6 or 5M")
    return round(count)


def _ranks(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fs-migrate plan",
        description="Show the units of a wrap policy, with each rank's memory and traffic. No weight is allocated.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="package.module:factory, file.py:factory, or a Hugging Face name or folder")
    add("--ranks", type=_ranks, required=True, metavar="N", help="how many ranks share the model")
    about = "These add up. With none: the model's _no_split_modules, or else size."
    add = parser.add_argument_group("policy", about).add_argument
    add("--class", dest="classes", nargs="+", action="extend", metavar="NAME", help="modules of these classes")
    add("--name", dest="names", nargs="+", action="extend", metavar="REGEX", help="modules whose whole name matches")
    add("--min-params", type=_count, metavar="N", help="modules with at least this many parameters, such as 50M")
    add = parser.add_argument_group("training").add_argument
    add("--fully-shard", action="store_true", help="for torch's fully_shard, which pads each parameter by rows")
    add("--optimizer", choices=list(_OPTIMIZER_SLOTS), default="adam", help="adam, the default, is AdamW too")
    add("--mixed-precision", choices=["float16", "bfloat16"], help="gather and reduce in this dtype")
    add("--no-reshard", action="store_true", help="reshard_after_forward=False: more memory, one gather fewer")
    return parser


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    try:
        from fs_compat.plan.building import BuildError, build_on_meta
        from fs_compat.plan.costs import Setup, make_plan
        from fs_compat.policies import PolicyError
    except ImportError as error:
        print_error(f"plan needs torch, and a CPU build is enough: pip install torch ({error})")
        return EXIT_ERROR
    setup = Setup(
        ranks=options.ranks,
        per_parameter=options.fully_shard,
        optimizer_slots=_OPTIMIZER_SLOTS[options.optimizer],
        in_half_precision=options.mixed_precision is not None,
        reshard_after_forward=not options.no_reshard,
    )
    try:
        policy, functions = _policy(options)
        plan = make_plan(build_on_meta(options.model), policy, setup)
    except (BuildError, PolicyError) as error:
        print_error(str(error))
        return EXIT_ERROR
    paint = Palette()
    title = f"{plan.parameters:,} parameters in {plan.units:,} units, on {options.ranks:,} ranks"
    print(paint(f"{clean(options.model)}: {title}", "bold"))
    _print_units(plan)
    _print_costs(plan, options)
    if plan.flags:
        print()
    for flag in plan.flags:
        print(f"{paint('warning:', 'bold', 'yellow')} {clean(flag)}")
    print(f"\n{paint('The code', 'bold')}")
    for line in _code(repr(policy), functions, options):
        print(f"  {clean(line)}".rstrip())
    return EXIT_DONE


def _policy(options: argparse.Namespace) -> "tuple[Policy, list[str]]":
    """The policy, and the functions that its code calls."""
    from fs_compat import policies

    parts = [
        *([policies.by_class(*options.classes)] if options.classes else []),
        *([policies.by_name(*options.names)] if options.names else []),
        *([policies.by_size(options.min_params)] if options.min_params else []),
    ] or [policies.default_policy()]
    policy = policies.any_of(*parts) if len(parts) > 1 else parts[0]
    return policy, sorted({"apply_policy", *(repr(each).partition("(")[0] for each in [policy, *parts])})


def _size(count: int) -> str:
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= scale:
            return f"{count / scale:.2f} {unit}"
    return f"{count:,} B"


def _print_table(rows: list[tuple[str, ...]], text_columns: int = 1) -> None:
    """The first row is the heading."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    print()
    for row in rows:
        cells = (f"{cell:{'<' if at < text_columns else '>'}{widths[at]}}" for at, cell in enumerate(row))
        line = "  ".join(cells).rstrip()
        print(Palette()(line, "bold") if row is rows[0] else line)


def _print_units(plan: "Plan") -> None:
    rows: list[tuple[str, ...]] = [("Unit", "Class", "Count", "Parameters", "Gathered")]
    for row in plan.rows:
        name, unit = "  " * row.depth + clean(row.name or "(root)"), row.unit
        rows.append((name, clean(unit.kind), f"{row.count:,}", f"{unit.parameters:,}", _size(unit.gather_bytes)))
    _print_table(rows, text_columns=2)


def _print_costs(plan: "Plan", options: argparse.Namespace) -> None:
    every_unit = sum(row.count * row.unit.gather_bytes for row in plan.rows)
    gathered = every_unit if options.no_reshard else plan.gathered_at_once_bytes
    memory = {
        "parameters": plan.parameter_bytes,
        "gradients": plan.gradient_bytes,
        f"optimizer state ({options.optimizer})": plan.optimizer_bytes,
        "buffers": plan.buffer_bytes,
        "largest gather": plan.largest_gather_bytes,
        "other units gathered with it": gathered - plan.largest_gather_bytes,
    }
    memory["total"] = sum(memory.values())
    _print_table([("Memory per rank", ""), *((f"  {label}", _size(count)) for label, count in memory.items())])
    print("  Activations are not counted, nor a prefetched unit or a unit's gradient before it is reduced.")
    traffic = {"all-gather": plan.gather_traffic, "reduce-scatter": plan.reduce_traffic}
    rows = [(f"  {label}", _size(count)) for label, count in {**traffic, "total": sum(traffic.values())}.items()]
    _print_table([("Traffic per step, sent by each rank", ""), *rows, ("  collectives", f"{plan.collectives:,}")])


def _code(policy: str, functions: list[str], options: argparse.Namespace) -> list[str]:
    imports, arguments, dtype = [], ["model", "policy"], options.mixed_precision
    if dtype:
        imports.append("import torch")
    if options.fully_shard:
        imports.append(f"from torch.distributed.fsdp import {'MixedPrecisionPolicy, ' if dtype else ''}fully_shard")
        arguments += ["shard=fully_shard", *([f"mp_policy=MixedPrecisionPolicy(torch.{dtype})"] if dtype else [])]
    elif dtype:
        arguments += ["mixed_precision=True", f"compute_dtype=torch.{dtype}"]
    if options.no_reshard:
        arguments.append("reshard_after_forward=False")
    imports.append(f"from fs_compat.policies import {', '.join(functions)}")
    return [*imports, "", f"policy = {policy}", f"model = apply_policy({', '.join(arguments)})"]
