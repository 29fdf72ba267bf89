"""`fs-migrate explain CODE`."""

import difflib

from codemods.cli import EXIT_DONE, EXIT_ERROR
from codemods.cli.terminal import Parser, print_error
from codemods.report.catalog import all_kinds
from codemods.report.explanations import as_markdown, as_text


def main(argv: list[str]) -> int:
    parser = Parser(prog="fs-migrate explain", description="Say what a finding means and what to do about it.")
    parser.add_argument("codes", nargs="*", metavar="CODE", help="a code or its name; without one, list them all")
    parser.add_argument("--markdown", action="store_true", help="print a Markdown page, of every code if none is given")
    arguments = parser.parse_args(argv)

    kinds = all_kinds()
    known = {key.lower(): kind for kind in kinds for key in (kind.code, kind.name)}
    for code in arguments.codes:
        if code.lower() not in known:
            near = difflib.get_close_matches(code.lower(), [kind.name for kind in kinds], n=1)
            hint = f"did you mean {near[0]}?" if near else "`fs-migrate explain` lists them all."
            print_error(f"there is no finding {code}; {hint}")
            return EXIT_ERROR
    chosen = [known[code.lower()] for code in arguments.codes]
    if arguments.markdown:
        print(as_markdown(chosen or kinds))
    elif chosen:
        print(*map(as_text, chosen), sep="\n\n\n")
    else:
        print(*(f"{kind.code}  {kind.severity.value:<6}  {kind.name}" for kind in kinds), sep="\n")
    return EXIT_DONE
