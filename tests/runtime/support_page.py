"""Write docs/support.md from the option table and the name table: `python -m tests.runtime.support_page`."""

from pathlib import Path

from fs_compat._tables import names
from fs_compat._tables.options import FSDP_OPTIONS, LAST_RELEASE, RELEASES, Rewrite

PAGE = Path(__file__).parents[2] / "docs" / "support.md"


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def code(words):
    return ", ".join(f"`{word}`" for word in words)


def span(releases):
    return releases[0] if len(releases) == 1 else f"{releases[0]} to {releases[-1]}"


def rewritten(option):
    if option.rewrite is not Rewrite.HELD:
        return option.rewrite.name.lower()
    return "holds back, unless at its default" + "".join(f" or equal to `{name}`" for name in option.like)


def render():
    options = [
        [code([o.name]), code([repr(o.default)]), span(o.releases), o.fsdp1, o.fsdp2, o.remark, rewritten(o)]
        for o in FSDP_OPTIONS
        if o.has_effect
    ]
    idle = [[code([o.name]), span(o.releases), o.remark, rewritten(o)] for o in FSDP_OPTIONS if not o.has_effect]
    modules = [
        [code([f"fs_compat.{path}".rstrip(".")]), code(sorted(names.names_in(path)))]
        for path in sorted(names.MODULES)
        if names.names_in(path)
    ]
    columns = ["Option", "Default", "Releases", "In torch's FSDP1", "In torch's FSDP2", "fs_compat itself"]
    columns.append("In a rewrite")
    lacking = {}
    for path, replacement in names.NOT_PROVIDED.items():
        lacking.setdefault(replacement, []).append(f"fairscale.{path}")
    return f"""\
# What fs_compat supports

<!-- Generated from fs_compat/_tables by `python -m tests.runtime.support_page`. -->

fs_compat has the API of fairscale {LAST_RELEASE}, and the older spellings that real code still uses.
[Differences from fairscale](differences.md) lists what does not behave the same.

## Options of `FullyShardedDataParallel`

"Releases" says which of fairscale {", ".join(RELEASES)} have the option. Arguments passed by position
follow the order of {LAST_RELEASE}.

{table(columns, options)}

These options are accepted and have no effect. A value that would have mattered gets one `CompatibilityWarning`.

{table(["Option", "Releases", "Why", "In a rewrite"], idle)}

## Modules and names

{table(["Module", "Names"], modules)}

## Not provided

Asking for one of these raises an `ImportError` that names the alternative. None is a drop-in replacement.

{table(["fairscale", "Nearest equivalent, and its limits"], [[code(paths), text] for text, paths in lacking.items()])}
"""


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
