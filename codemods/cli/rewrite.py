"""`fs-migrate PATH ...`: the command that has no name."""

import argparse
import sys
from pathlib import Path
from typing import Any, NoReturn

from codemods.cli import COMMANDS, EXIT_DONE, EXIT_ERROR, EXIT_PENDING, output
from codemods.cli.options import SettingsError, add_rewrite_options, settings_from
from codemods.cli.terminal import Parser, ProgressBar, print_error
from codemods.migrate import Migration, apply, plan
from codemods.report.findings import Severity


def build_parser() -> argparse.ArgumentParser:
    commands = "\n".join(f"  fs-migrate {name:<9} {purpose}" for name, purpose in COMMANDS.items())
    parser = Parser(
        prog="fs-migrate",
        usage="%(prog)s [options] PATH [PATH ...]",
        description="Rewrite fairscale code in place: to plain torch where that is safe, to fs_compat where it is not.",
        epilog=f"other commands (write ./verify for a folder of that name):\n{commands}\n\n"
        "exit codes:\n  0 done, or nothing to do\n"
        "  1 changes are pending, or something is left for a person\n  2 error",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("paths", nargs="+", type=_path, metavar="PATH", help="files and folders to migrate")
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if anything would change")
    parser.add_argument("--diff", action="store_true", help="like --check, and print a patch that git apply accepts")
    parser.add_argument("--output-format", choices=list(output.FORMATS), default="text", help="(default: text)")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only what needs a person, one line each")
    parser.add_argument("-v", "--verbose", action="store_true", help="list every note, and every reason to hold back")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    add_rewrite_options(parser)
    return parser


def main(argv: list[str]) -> int:
    parser = build_parser()
    # Python before 3.13 loses `--` when it lets options and paths alternate.
    arguments = parser.parse_args(argv) if "--" in argv else parser.parse_intermixed_args(argv)
    try:
        settings = settings_from(arguments, arguments.paths)
    except SettingsError as error:
        print_error(str(error))
        return EXIT_ERROR
    writes = not (arguments.check or arguments.diff)
    with ProgressBar("Migrating", enabled=not arguments.quiet) as progress:
        migration = plan(arguments.paths, settings, progress)
        if writes:
            migration = apply(migration, progress)
    if arguments.diff:
        output.print_patch(migration)
    run = output.Run(migration, writes, _exit_code(migration, writes), arguments.quiet, arguments.verbose, argv)
    output.FORMATS[arguments.output_format](run, sys.stderr if arguments.diff else sys.stdout)
    return run.exit_code


def _exit_code(migration: Migration, written: bool) -> int:
    if migration.has(Severity.ERROR):
        return EXIT_ERROR
    return EXIT_PENDING if migration.has(Severity.ACTION) or (migration.changes and not written) else EXIT_DONE


def _path(argument: str) -> Path:
    if not argument:  # An unset shell variable must not come to mean the working folder.
        raise argparse.ArgumentTypeError("a path is empty")
    return Path(argument)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib import metadata  # Slow to import.

        try:
            print(f"fs-migrate {metadata.version('fs-compat')}")
        except metadata.PackageNotFoundError:
            print("fs-migrate (not installed, so its version is unknown)")
        parser.exit()
