"""Rewrite source text without running it."""

import dataclasses
import re
import textwrap

from codemods.analysis import analyse
from codemods.analysis.outcomes import Target
from codemods.editing import rewrite
from codemods.files.selection import select


@dataclasses.dataclass
class Rewritten:
    text: str
    codes: list
    analysis: object


def clean(text):
    return textwrap.dedent(text).lstrip("\n").rstrip(" ")


def rewritten(folder, text, target="fsdp2", unsafe=False, only=None):
    """`text` is main.py, and a line `# file: a/b.py` starts another file. The result has the same form."""
    first, *rest = re.split(r"^# file: (.*)\n", clean(text), flags=re.MULTILINE)
    files = {"main.py": first, **dict(zip(rest[::2], rest[1::2], strict=True))}
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source, encoding="utf-8")
    analysis = analyse(select([folder / only if only else folder], []), Target(target), unsafe)
    for group in analysis.groups:
        for source, data in rewrite(group):
            files[source.path.relative_to(folder).as_posix()] = data.decode()
    joined = "".join(source if name == "main.py" else f"# file: {name}\n{source}" for name, source in files.items())
    return Rewritten(joined, [finding.kind.code for finding in analysis.findings], analysis)


def folded(text):
    """With one line for the helper `shard` and its parts, where they stand in a script."""
    return re.sub(r"(?s)def shard\(.*?def _show_inputs.*?else None\n", "def shard(): ...\n", text)


def assert_becomes(folder, before, after, target="fsdp2", **options):
    """A second run must change nothing, and going by way of fs_compat must end at the same place."""
    result = rewritten(folder, before, target, **options)
    assert folded(result.text) == clean(after)
    assert rewritten(folder, result.text, target, **options).text == result.text
    if target == "compat" or "checkpoint_wrapper" not in before:  # fs_compat's checkpointing stays there.
        halfway = rewritten(folder, before, "compat", **options).text
        assert rewritten(folder, halfway, target, **options).text == result.text
    return result


def assert_unchanged(folder, text, target="fsdp2", **options):
    return assert_becomes(folder, text, text, target, **options)
