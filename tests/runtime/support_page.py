"""Write docs/support.md from the option table and the name table: `python -m tests.runtime.support_page`."""

import re
from pathlib import Path

from fs_compat._tables import missing, names
from fs_compat._tables.options import FSDP_OPTIONS, LAST_RELEASE, RELEASES, Rewrite
from tests.runtime.fairscale_names import public_names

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


def status(module, name):
    if names.follow(module, [name]):
        return "yes"
    title = missing.find(names.join(module, name)).title
    return f"no: [{title}](#{re.sub(r'[^a-z_ -]', '', title.lower()).replace(' ', '-')})"


def name_rows():
    """fairscale's names, and the older ones that fs_compat has too."""
    found = {module: set(listed) for module, listed in public_names().items()}
    for module in names.MODULES:
        found.setdefault(module, set()).update(names.names_in(module))
    for module in sorted(found):
        for name in sorted(found[module]):
            yield [code([names.join(module, name)]), status(module, name)]


def render():
    options = [
        [code([o.name]), code([repr(o.default)]), span(o.releases), o.fsdp1, o.fsdp2, o.remark, rewritten(o)]
        for o in FSDP_OPTIONS
        if o.has_effect
    ]
    idle = [[code([o.name]), span(o.releases), o.remark, rewritten(o)] for o in FSDP_OPTIONS if not o.has_effect]
    columns = ["Option", "Default", "Releases", "In torch's FSDP1", "In torch's FSDP2", "fs_compat itself"]
    columns.append("In a rewrite")
    lacking = "\n\n".join(
        f"### {part.title[0].upper()}{part.title[1:]}\n\nUse {part.advice}." for part in missing.PARTS
    )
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

## Not provided

Importing one of these raises an `ImportError`, and `fs-migrate` reports it. No alternative is a drop-in replacement.

{lacking}

## Every name

Each public name of fairscale {LAST_RELEASE}, under each module that offers it, and fs_compat's older paths.

{table(["Name, below `fairscale` or `fs_compat`", "Provided"], list(name_rows()))}
"""


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
