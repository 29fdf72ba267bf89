"""`fs-migrate verify PATH -- SCRIPT ...`"""

import argparse
import contextlib
import json
import math
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from codemods.cli import EXIT_DONE, EXIT_ERROR, EXIT_PENDING
from codemods.cli.options import SettingsError, add_rewrite_options, settings_from
from codemods.cli.terminal import Palette, Parser, Style, clean, print_error
from codemods.verify import page
from codemods.verify.environment import Environment
from codemods.verify.probe.protocol import Call, Measure
from codemods.verify.request import Request, VerifyError
from codemods.verify.result import Result, Verdict, fails, tolerance_text
from codemods.verify.verification import verify

_ENDINGS: dict[Verdict, tuple[int, Style]] = {
    Verdict.IDENTICAL: (EXIT_DONE, "green"),
    Verdict.EQUAL: (EXIT_DONE, "green"),
    Verdict.DIFFERENT: (EXIT_PENDING, "red"),
    Verdict.UNKNOWN: (EXIT_ERROR, "yellow"),
}
_MOST_ITEMS = 6
_MOST_ROWS = 12


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="fs-migrate verify",
        usage="%(prog)s [options] PATH -- SCRIPT [ARGS ...]\n       %(prog)s [options] PATH -- -m MODULE [ARGS ...]",
        description="Run a script briefly before and after the migration, and compare losses, gradients, weights,\n"
        "outputs and saved files. Both runs use a copy of PATH.\n\n"
        "This RUNS YOUR CODE, with your permissions. Use it only on code that you trust.",
        epilog="exit codes:\n  0 identical, or equal within the tolerance\n  1 different\n  2 could not tell, or error",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("path", type=Path, metavar="PATH", help="the project's folder; the script is named from there")
    add("--against", metavar="REV", help="rewrite nothing, and compare the working tree with this git revision")
    add("--alias", action="store_true", help="rewrite nothing, and compare fairscale with fs_compat.install()")
    add("--python", default=sys.executable, metavar="PATH", help="the interpreter that has torch (default: this one)")
    add("--original-python", metavar="PATH", help="run the original with this interpreter, as on an older torch")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda also reports memory and time (default: cpu)")
    add("--ranks", type=_count, default=Request.ranks, metavar="N", help="for a torchrun script (default: %(default)s)")
    add("--steps", type=_count, default=Request.steps, metavar="N", help="optimizer steps (default: %(default)s)")
    add(
        "--calls",
        type=_count,
        metavar="N",
        help=f"module calls in a row, outside training (default: {Request.USUAL_CALLS}, or --steps if that is more)",
    )
    add(
        "--timeout",
        type=_seconds,
        default=Request.timeout,
        metavar="SECONDS",
        help="for each run (default: %(default)s)",
    )
    add(
        "--writable",
        type=Path,
        action="append",
        default=[],
        metavar="FOLDER",
        help="let the script change the real files in this folder, such as a download cache; may be repeated",
    )
    add("--output-format", choices=["text", "json"], default="text", help="(default: text)")
    add("--report", type=Path, metavar="FILE.html", help="also write a page with the curves, the errors and the diff")
    add_rewrite_options(parser)
    return parser


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    parser = build_parser()
    arguments, unknown = parser.parse_known_args(argv[:split])
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)} (the script and its arguments go after --)")
    if arguments.alias and arguments.against is not None:
        parser.error("--alias and --against are two ways to choose what is compared; give one")
    if (arguments.alias or arguments.against is not None) and (
        arguments.target or arguments.unsafe or arguments.exclude
    ):
        option = "--alias" if arguments.alias else "--against"
        parser.error(f"{option} rewrites nothing, so --target, --unsafe and --exclude have no meaning with it")
    handlers = {number: signal.signal(number, _exit_in_order) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        result = _verify(arguments, argv[split + 1 :])
        if arguments.output_format == "json":
            print(json.dumps(result.as_json(), indent=2))
        else:
            print("\n".join(_lines(result, Palette())))
        if arguments.report:
            arguments.report.write_text(page.render(result), encoding="utf-8")
    except BrokenPipeError:
        raise
    except (VerifyError, SettingsError, OSError) as error:
        print_error(str(error))
        return EXIT_ERROR
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return _ENDINGS[result.verdict][0]


def _verify(arguments: argparse.Namespace, command: list[str]) -> Result:
    if (report := arguments.report) and (report.is_dir() or not os.access(report.parent, os.W_OK)):
        raise VerifyError(f"cannot write the report to {report}")
    if report and report.suffix.lower() not in (".html", ".htm") and report.is_file():
        raise VerifyError(f"the report would replace {report}; give it a name that ends in .html")
    settings = settings_from(arguments, [arguments.path])
    request = Request(
        arguments.path,
        command,
        settings,
        arguments.against,
        arguments.ranks,
        arguments.steps,
        arguments.timeout,
        arguments.writable,
        arguments.calls,
        arguments.alias,
    )
    with contextlib.ExitStack() as stack:
        stack.callback(_show_status, "")
        new = stack.enter_context(Environment(arguments.python, arguments.path, arguments.device))
        old = None
        if arguments.original_python:
            other = Environment(arguments.original_python, arguments.path, arguments.device, "--original-python")
            old = stack.enter_context(other)  # It ends first, since its runs write to the new one's folder.
        return verify(request, new, _show_status, _warn, old)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return float(text)


def _exit_in_order(number: int, _: object) -> None:
    sys.exit(128 + number)


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


def _show_status(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{text + ' ...' * bool(text):<70}\r", end="", file=sys.stderr, flush=True)


def _lines(result: Result, paint: Palette) -> Iterator[str]:
    yield paint(clean(f"{result.command} and {result.subject}"), "bold")
    verdict = paint(f"{result.verdict.value.capitalize()}.", "bold", _ENDINGS[result.verdict][1])
    if result.scope:
        yield f"{verdict} {result.scope}"
    if result.comparison and (result.rows() or result.comparison["calls"]):
        yield from _steps(result, paint)
        yield from _calls(result.comparison["calls"], paint)
        yield paint(tolerance_text(result.comparison), "dim")
    if costs := result.cost_rows():
        yield from ["", paint(f"{'':15}  {'original':>12}  {'rewrite':>12}", "dim")]
        yield from (f"{what:15}  {old:>12}  {new:>12}" for what, old, new in costs)
    for excerpt in result.excerpts:
        yield from ["", paint(clean(f"{excerpt.title}:"), "bold"), *(f"  {clean(line)}" for line in excerpt.lines)]
    yield from _items("Differences in the first step that has any", result.differences_in_brief(), paint)
    yield from _items("fairscale itself is wrong here, which may be the cause", result.fairscale_faults, paint)
    yield from _items(*result.evidence(), paint, most=len(result.doubts))
    yield from _items("Not compared", result.not_compared, paint)
    yield from _items("Notes", result.all_notes, paint)
    yield from ["", f"{verdict} {clean(result.summary)}"]


def _steps(result: Result, paint: Palette) -> Iterator[str]:
    if not (rows := result.rows()):
        return
    yield from ["", paint("step  original loss  rewrite's loss  loss error  gradient error  weight error", "dim")]
    first_bad = result.differences[0]["step"] if result.differences else 0
    for row in rows:
        if row.step == first_bad or _is_shown(row.step, len(rows)):
            old, new = ("-" if loss is None else f"{loss:.7g}" for loss in row.losses)
            errors = f"{_cell(row.gradients, 14, paint)}  {_cell(row.weights, 12, paint)}"
            if row.skipped:
                errors = "skipped for overflow".rjust(28)
            yield f"{row.step:>4}  {old:>13}  {new:>14}  {_cell(row.loss, 10, paint)}  {errors}"


def _calls(calls: list[Call], paint: Palette) -> Iterator[str]:
    if calls:
        yield from ["", paint("call  output error  module", "dim")]
    first_unequal = next((call for call in calls if call["error"]), None)
    for number, call in enumerate(calls, 1):
        if call is first_unequal or _is_shown(number, len(calls)):
            error = f"{call['error']:.1e}" if call["error"] else "0"
            what = ", ".join(filter(None, [call["module"], call["place"]]))
            if call["step"]:
                what += f", after step {call['step']}"
            yield f"{call['call']:>4}  {error:>12}  {clean(what)}"


def _is_shown(number: int, total: int) -> bool:
    return number in (1, total) or number % math.ceil(total / _MOST_ROWS) == 0


def _cell(measure: Measure | None, width: int, paint: Palette) -> str:
    if not measure:
        return "-".rjust(width)
    figure = f"{measure['error']:.1e}" if measure["error"] else "0"
    return paint(f"! {figure}".rjust(width), "red") if fails(measure) else figure.rjust(width)


def _items(title: str, items: Sequence[str], paint: Palette, most: int = _MOST_ITEMS) -> Iterator[str]:
    if items:
        yield from ["", paint(f"{title}:", "bold")]
        shown = items if len(items) <= most else items[: most - 1]
        yield from (f"  - {clean(item)}" for item in shown)
        if len(shown) < len(items):
            yield f"  and {len(items) - len(shown)} more, which --output-format json lists"
