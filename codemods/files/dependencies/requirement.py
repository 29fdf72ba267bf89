"""Requirements as pip reads them, and the one that names fs-compat. A bare name would fetch someone else's package."""

import json
import re
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    import packaging.requirements

_URL = re.compile(r"[a-z][a-z0-9+]*://\S+")
_GIT = re.compile(
    r"git\+(?P<git>\w+://[^/]*/[^@#\s]*)(@(?P<rev>[^#\s]+))?(#.*?subdirectory=(?P<subdirectory>[^&\s]+))?"
)


def parse(specifier: str) -> "packaging.requirements.Requirement | None":
    """None for what is not in the form of PEP 508: a path, a bare URL, an option, or a project's own syntax."""
    from packaging.requirements import InvalidRequirement, Requirement  # Slow to import.

    try:
        parsed = Requirement(specifier.strip())
    except InvalidRequirement:
        return None
    return None if parsed.name.endswith((".whl", ".tar.gz", ".zip")) else parsed


def normalise(name: str) -> str:
    from packaging.utils import canonicalize_name

    return canonicalize_name(name)


class Requirement:
    """`line` suits a requirements file. `standard` is the form of PEP 508, which a path or `-e` does not have."""

    def __init__(self, given: str) -> None:
        self.line = given.strip()
        if _URL.fullmatch(self.line):  # A setup.py that reads a requirements file needs the name.
            self.line = f"fs-compat @ {self.line}"
        parsed = parse(self.line)
        if not self.line.isprintable() or not (parsed or re.search(r"^[.-]|^\S*[/\\]|\.(whl|gz|zip)$", self.line)):
            raise ValueError("the requirement must be one line that pip accepts, such as 'fs-compat @ git+URL'")
        self.name = normalise(parsed.name) if parsed else "fs-compat"
        self.url = parsed.url if parsed else None
        self.versions = str(parsed.specifier) if parsed else ""
        is_path = not parsed or (self.url and not _URL.fullmatch(self.url))
        self.standard = None if is_path else self.line
        if parsed and self.name == "fs-compat" and not (self.url or self.versions):
            raise ValueError(
                "a bare fs-compat requirement would install another project from PyPI; write 'fs-compat @ git+URL'"
            )

    @property
    def poetry_fields(self) -> dict[str, str] | None:
        if git := _GIT.search(self.line):
            return {key: value for key, value in git.groupdict().items() if value}
        if self.standard:
            return {"url": self.url} if self.url else {"version": self.versions or "*"}
        return None if self.line.startswith("-") else {"path": self.url or self.line}


def installed_from() -> Requirement | None:
    """The git URL and commit that this copy was installed from (PEP 610), if other machines can reach it."""
    from importlib import metadata  # Slow to import.

    try:
        origin = json.loads(metadata.distribution("fs-compat").read_text("direct_url.json") or "{}")
        address = urlsplit(origin["url"])
        is_local = address.scheme == "file" or address.hostname in (None, "localhost", "127.0.0.1", "::1")
        if is_local or origin["vcs_info"]["vcs"] != "git":
            return None
        # A password or token must not end up in the user's repository.
        url = re.sub(r"^(https?://)[^/]*@", r"\1", origin["url"])
        subdirectory = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return Requirement(f"fs-compat @ git+{url}@{origin['vcs_info']['commit_id']}{subdirectory}")
    except (metadata.PackageNotFoundError, KeyError, TypeError, ValueError):
        return None
