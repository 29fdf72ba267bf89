"""FS001 to FS099: reading, choosing and writing files, and the files that declare dependencies."""

from codemods.report.findings import Kind, Severity

MISSING_PATH = Kind(
    "FS001",
    "missing-path",
    Severity.ERROR,
    "A path on the command line does not exist.",
    "Check the spelling and the working folder.",
)
UNREADABLE = Kind(
    "FS002",
    "unreadable-file",
    Severity.ERROR,
    "The system refused to read a file or folder, so its uses of fairscale are unknown.",
    "Make it readable, or leave it out with --exclude.",
)
BINARY = Kind(
    "FS003",
    "binary-file",
    Severity.ERROR,
    "A file is named like source code but holds null bytes.",
    "Restore the file, or leave it out with --exclude.",
)
UNDECODABLE = Kind(
    "FS004",
    "wrong-encoding",
    Severity.ERROR,
    "A file's bytes are not valid in the encoding that it declares (UTF-8 if it declares none).",
    "Save it as UTF-8, or name its encoding in a coding line.",
    before="name = 'café'  # saved as Windows-1252",
    after="# coding: cp1252\nname = 'café'",
)
TOO_LARGE = Kind(
    "FS005",
    "file-too-large",
    Severity.ERROR,
    "A file is past the size limit, which keeps generated data from exhausting memory.",
    "Move its uses of fairscale to a smaller file, or clear a notebook's outputs.",
)
SYNTAX_ERROR = Kind(
    "FS006",
    "syntax-error",
    Severity.ERROR,
    "A file does not parse, so its uses of fairscale are unknown.",
    "Fix the syntax. If it is valid in a newer Python, run fs-migrate on that Python.",
)
PYTHON_2 = Kind(
    "FS007",
    "python-2",
    Severity.ERROR,
    "A file is written in Python 2, which neither fairscale nor fs-migrate supports.",
    "Port it to Python 3, or delete it if it is dead.",
    before='print "loss", loss',
    after='print("loss", loss)',
)
NEWER_SYNTAX = Kind(
    "FS008",
    "newer-syntax",
    Severity.ERROR,
    "fs-migrate reads code with the grammar of the Python that runs it, and this file needs a newer one.",
    "Install fs-migrate in the Python that your project uses, and run it there.",
)
TOO_DEEP = Kind(
    "FS009",
    "nested-too-deeply",
    Severity.ERROR,
    "A statement is past the nesting limit, beyond which parsers overflow the stack. Each operator, `elif` or "
    "adjacent string of a chain counts as one level.",
    "Split the statement, or move it to a file that does not use fairscale.",
)
BROKEN_NOTEBOOK = Kind(
    "FS010",
    "broken-notebook",
    Severity.ERROR,
    "A .ipynb file is not valid JSON, or lacks a notebook's structure. Merge conflicts are the usual cause.",
    "Repair it until Jupyter opens it.",
)
LINK_LOOP = Kind(
    "FS011",
    "link-loop",
    Severity.ERROR,
    "A symbolic link leads back to itself, so there is no file to read.",
    "Remove or repair the link.",
)
UNRENDERABLE = Kind(
    "FS012",
    "edit-does-not-fit",
    Severity.ERROR,
    "The rewrite cannot be stored without damage to the file's encoding, or to a notebook's cells or magics.",
    "Save the file as UTF-8, or move the code off the magic's line. --target compat makes smaller edits.",
)
WRITE_FAILED = Kind(
    "FS013",
    "write-failed",
    Severity.ERROR,
    "A file is read-only, or the disk is full. Files that must change together with it were left as they were too.",
    "Remove the cause and run fs-migrate again.",
)
EDITED_MEANWHILE = Kind(
    "FS014",
    "edited-during-run",
    Severity.ERROR,
    "A file changed after fs-migrate had read it. The edit was kept, and the files that must change together with "
    "it were left as they were.",
    "Run fs-migrate again.",
)
SKIPPED = Kind(
    "FS020",
    "skipped",
    Severity.NOTE,
    "Virtual environments, build output, copies of fairscale, excluded paths, paths that git ignores and links that "
    "lead elsewhere are not rewritten.",
    "To migrate one, name it on the command line and drop any pattern that excludes it.",
)
