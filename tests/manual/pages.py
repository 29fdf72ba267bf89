"""The manual's pages, and how their code blocks are read. Commands start in the root of a clone.

sh        One command a line. It must exit with 0, unless its comment says `exits N`.
console   The same, for lines that start with `$ `. The lines below one must appear in its output, in that order.
python    If the first line is `# NAME.py`, a file for later blocks to use. Otherwise it is run, together with the
          Python blocks that directly follow it: on two ranks if they call `init_process_group`, else in one process.
toml      A file, named in the same way.
diff      What the rewrite makes of the old lines.
text      Not code.
"""

import dataclasses
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "legacy_examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"(?ms)^( *)```(.*?)\n(.*?)^ *```")


@dataclasses.dataclass
class Command:
    line: str
    shown: list = dataclasses.field(default_factory=list)

    @property
    def exit_code(self):
        stated = re.search(r"# exits (\d+)", self.line)
        return int(stated[1]) if stated else 0


@dataclasses.dataclass
class File:
    name: str
    text: str


@dataclasses.dataclass
class Script:
    text: str


@dataclasses.dataclass
class Diff:
    text: str

    def without(self, sign):
        return "\n".join(line[1:] for line in self.text.splitlines() if not line.startswith(sign))


def steps_of(markdown):
    steps = []
    for indent, language, text in FENCED.findall(markdown):
        text = re.sub(rf"(?m)^{indent}", "", text)
        named = re.match(r"# (\S+\.(?:py|toml))\n", text)
        if named and language in ("python", "toml"):
            steps.append(File(named[1], text))
        elif language == "python" and steps and isinstance(steps[-1], Script):
            steps[-1].text += text
        elif language == "python":
            steps.append(Script(text))
        elif language in ("sh", ""):
            steps += [Command(line) for line in text.splitlines() if line.strip()]
        elif language == "console":
            steps += _session(text)
        elif language == "diff":
            steps.append(Diff(text))
        elif language != "text":
            raise ValueError(f"nothing would check this {language} block:\n{text}")
    return steps


def _session(text):
    if not text.startswith("$ "):
        raise ValueError(f"this console block does not start with a command:\n{text}")
    commands = []
    for line in text.splitlines():
        if line.startswith("$ "):
            commands.append(Command(line.removeprefix("$ ")))
        else:
            commands[-1].shown.append(line)
    return commands
