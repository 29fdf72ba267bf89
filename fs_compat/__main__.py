"""`python -m fs_compat script.py`: run a program with fs_compat in fairscale's place."""

import importlib.util
import os
import runpy
import sys

from fs_compat._install import install

_USAGE = """\
usage: python -m fs_compat SCRIPT [ARGUMENT ...]
       python -m fs_compat -m MODULE [ARGUMENT ...]
       torchrun [OPTION ...] -m fs_compat SCRIPT [ARGUMENT ...]

Run a Python program so that `import fairscale` gives fs_compat."""


def main(arguments: list[str]) -> int:
    # torch.distributed.launch puts this before our own arguments, and it is meant for the program.
    local_rank = [arguments.pop(0)] if arguments and arguments[0].startswith(("--local-rank=", "--local_rank=")) else []
    match arguments:
        case ["-h" | "--help", *_]:
            print(_USAGE)
        case ["-m", module, *rest]:
            sys.argv[:] = [module, *local_rank, *rest]
            install()
            if not _is_importable(module):
                print(f"python -m fs_compat: there is no module named {module}", file=sys.stderr)
                return 2
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *rest] if not script.startswith("-"):
            if not os.access(script, os.R_OK):
                reason = "cannot be read" if os.path.exists(script) else "does not exist"
                print(f"python -m fs_compat: {script} {reason}", file=sys.stderr)
                return 2
            sys.argv[:] = [script, *local_rank, *rest]
            if not getattr(sys.flags, "safe_path", False):  # As Python does: the script's folder, not the current one.
                sys.path[0] = os.path.dirname(os.path.realpath(script))
            install()
            runpy.run_path(os.path.abspath(script), run_name="__main__")
        case _:
            print(_USAGE, file=sys.stderr)
            return 2
    return 0


def _is_importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError as error:
        if not module.startswith(f"{error.name}."):
            raise  # Something that its package imports is missing.
        return False


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
