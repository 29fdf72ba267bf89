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
INTERRUPTED = Kind(
    "FS015",
    "interrupted-run",
    Severity.ERROR,
    "An earlier run was killed between writing files that belong together, and left a journal. Nothing is analysed "
    "until that group is wholly old or wholly new.",
    "Run fs-migrate on the same paths without --check or --diff. If it cannot finish, restore the group's files from "
    "version control and delete the journal.",
)
INTERNAL_ERROR = Kind(
    "FS016",
    "internal-error",
    Severity.ERROR,
    "fs-migrate failed through a fault of its own. The files concerned were left as they were.",
    "Report the message with the code that causes it. Until then, try --target compat or --exclude.",
)
SKIPPED = Kind(
    "FS020",
    "skipped",
    Severity.NOTE,
    "Virtual environments, build output, copies of fairscale, git submodules, excluded paths, paths that git ignores "
    "and links that lead elsewhere are not rewritten.",
    "To migrate one, name it on the command line and drop any pattern that excludes it.",
)
UNUSED_SETTINGS = Kind(
    "FS021",
    "unused-settings",
    Severity.NOTE,
    "One run has one set of settings, those of the project around the given paths. A project nested inside it has a "
    "[tool.fs-migrate] table of its own, which was not used.",
    "Exclude the inner project, and run fs-migrate on it separately.",
)
RECOVERED = Kind(
    "FS022",
    "recovered",
    Severity.NOTE,
    "An earlier run was killed between writing files that belong together. This run first evened them out.",
    "Review the changes in version control: this run's list leaves out the files of the earlier one.",
)
ADD_REQUIREMENT = Kind(
    "FS030",
    "add-fs-compat",
    Severity.ACTION,
    "The code imports fs_compat, and this file still installs only fairscale. fs-migrate never writes a bare "
    "`fs-compat`, because that name on PyPI is not this project's.",
    "Add fs-compat by its git URL or path, or run again with --requirement 'fs-compat @ git+URL'.",
    before="fairscale==0.4.13",
    after="fs-compat @ git+https://example.com/fs-compat.git",
)
INSTALL_COMPAT = Kind(
    "FS031",
    "install-fs-compat",
    Severity.NOTE,
    "The code imports fs_compat, and no dependency file of the project lists it or fairscale.",
    "Install fs-compat, from its git URL or path, wherever this code runs.",
)
HIDDEN_IMPORT = Kind(
    "FS032",
    "try-hides-fs-compat",
    Severity.NOTE,
    "This `try` swallows a failed import of fs_compat, and no dependency file installs it. Where it is missing, "
    "training would go on with the feature turned off.",
    "Install fs-compat wherever this code runs, or take the import out of the `try`.",
    before="try:\n    from fs_compat.nn import checkpoint_wrapper\nexcept ImportError:\n    pass",
    after="from fs_compat.nn import checkpoint_wrapper",
)
STILL_INSTALLED = Kind(
    "FS033",
    "installs-fairscale",
    Severity.ACTION,
    "A Dockerfile, a script, a notebook's shell line or a dependency in a form that fs-migrate does not edit installs "
    "fairscale, which the code has stopped needing.",
    "Remove fairscale here, and name torch and numpy if they came only with it. If the code imports fs_compat, install "
    "that from its git URL or path.",
    before="RUN pip install torch fairscale",
    after="RUN pip install torch",
)
NAMED_OUTSIDE_PYTHON = Kind(
    "FS034",
    "fairscale-outside-python",
    Severity.ACTION,
    "A configuration file, a script or a notebook's magic names one of fairscale's modules, so the dependency stays. "
    "Objects that are built from it do not work together with migrated code: an `enable_wrap` and a `wrap` from "
    "different libraries shard nothing.",
    "Migrate with --target compat and write fs_compat here, or build the object in Python.",
    before="_target_: fairscale.optim.OSS",
    after="_target_: fs_compat.optim.OSS",
)
OLD_TORCH = Kind(
    "FS035",
    "torch-too-old",
    Severity.ACTION,
    "A pin keeps torch, or Python, below the release that the rewritten code needs. fs_compat needs torch 2.8 and "
    "Python 3.10.",
    "Raise the pin.",
    before="torch==1.12.1",
    after="torch==2.13.0",
)
USED_BY_LIBRARY = Kind(
    "FS036",
    "library-needs-fairscale",
    Severity.ACTION,
    "Another library imports fairscale for this option, or the project lists fairscale without importing it and has a "
    "library that may. So the dependency stays.",
    "Use that library's option for torch's own FSDP, or call fs_compat.install() before importing it; "
    "`fs-migrate verify --alias PATH -- train.py` shows whether that trains alike. If the library "
    "does not need fairscale, delete the entry; to keep it, add `# fs-migrate: ignore` to it.",
    before='Trainer(strategy="ddp_sharded")',
    after='Trainer(strategy="fsdp_native")',
)
STALE_DEPENDENCY = Kind(
    "FS037",
    "stale-dependency",
    Severity.NOTE,
    "A package that the code has stopped needing is listed where fs-migrate does not remove it: fairscale in a lock "
    "file or outside the given paths, or fs-compat, which may be there for its command.",
    "Remove the entry, or generate a lock file again with its own tool.",
)
URL_IN_PACKAGE = Kind(
    "FS038",
    "url-in-package",
    Severity.NOTE,
    "A package now requires fs-compat by URL. It builds and installs, but PyPI refuses an upload with such a "
    "requirement, even in an extra.",
    "If you publish there, go on to plain torch, or take the entry out and tell your users to install fs-compat.",
)
KEPT_FOR_SUBMODULE = Kind(
    "FS039",
    "kept-for-submodule",
    Severity.NOTE,
    "A git submodule imports fairscale, or is not checked out and so may. It is another repository, which is rewritten "
    "only if it is named, so the dependency stays.",
    "Run again once it is checked out. To migrate it too, name it: `fs-migrate . path/to/submodule`.",
)
INSTALL_LINE_IN_DOCS = Kind(
    "FS040",
    "docs-install-fairscale",
    Severity.NOTE,
    "The project's documentation still has its readers install fairscale, which the code has stopped needing.",
    "Take fairscale out of the line. If the code now imports fs_compat, name fs-compat there.",
    "pip install torch fairscale",
    "pip install torch",
)
INSTALLED_FROM_GIT = Kind(
    "FS041",
    "fairscale-from-git",
    Severity.ACTION,
    "The project installs fairscale from a git branch or a fork. fs_compat and the rewrite follow the last release, "
    "0.4.13, so whatever that branch added or changed is not carried over.",
    "Compare the branch with the tag v0.4.13. Or run `fs-migrate verify --original-python` on the code as it was, with "
    "a Python that has the branch installed.",
    "fairscale @ git+https://example.com/lab/fairscale.git@faster-fsdp",
)
