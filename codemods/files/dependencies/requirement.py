"""How dependency files should name fs-compat. A bare name would fetch someone else's package from PyPI."""

import json
import re

_NAMED = re.compile(r"(?P<name>[A-Za-z0-9][\w.-]*)\s*(\[[^\]]*\])?\s*(?P<rest>[@<>=!~(;].*)?")
_URL = re.compile(r"[a-z][a-z0-9+]*://\S+")
_GIT = re.compile(
    r"git\+(?P<git>\w+://[^/]*/[^@#\s]*)(@(?P<rev>[^#\s]+))?(#.*?subdirectory=(?P<subdirectory>[^&\s]+))?"
)


class Requirement:
    """`line` suits a requirements file. `standard` is the form of PEP 508, which a path or `-e` does not have."""

    def __init__(self, given: str) -> None:
        self.line = given.strip()
        if not self.line or not self.line.isprintable():
            raise ValueError("the requirement must be one line, such as 'fs-compat @ git+URL'")
        named = (
            None if self.line.endswith((".whl", ".tar.gz")) and "@" not in self.line else _NAMED.fullmatch(self.line)
        )
        if named and normalise(named["name"]) == "fs-compat" and (named["rest"] or ";").startswith(";"):
            raise ValueError(
                "a bare fs-compat requirement would install another project from PyPI; write 'fs-compat @ git+URL'"
            )
        self.name = normalise(named["name"]) if named else "fs-compat"
        self.standard = self.line if named else f"fs-compat @ {self.line}" if _URL.fullmatch(self.line) else None

    @property
    def poetry_fields(self) -> dict[str, str] | None:
        if git := _GIT.search(self.line):
            return {key: value for key, value in git.groupdict().items() if value}
        if url := _URL.search(self.line):
            return {"url": url[0]}
        if version := re.search(r"[<>=!~][^;]*$", self.line):
            return {"version": version[0]}
        return None if self.standard or self.line.startswith("-") else {"path": self.line}


def normalise(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed_from() -> Requirement | None:
    """The git URL and commit that this copy was installed from, as its installer recorded them (PEP 610)."""
    from importlib import metadata  # Slow to import.

    try:
        origin = json.loads(metadata.distribution("fs-compat").read_text("direct_url.json") or "{}")
        if origin["vcs_info"]["vcs"] != "git":
            return None
        # A password or token must not end up in the user's repository.
        url = re.sub(r"^(https?://)[^/]*@", r"\1", origin["url"])
        subdirectory = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return Requirement(f"fs-compat @ git+{url}@{origin['vcs_info']['commit_id']}{subdirectory}")
    except (metadata.PackageNotFoundError, KeyError, TypeError, ValueError):
        return None
