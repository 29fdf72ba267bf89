"""`fs-migrate convert`: merge, reshard or describe fairscale's checkpoints."""

import argparse
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from codemods.cli import EXIT_DONE, EXIT_ERROR, EXIT_PENDING
from codemods.cli.terminal import Palette, ProgressBar, clean, print_error

if TYPE_CHECKING:
    from fs_compat.convert import Report

_EXAMPLES = """examples:
  fs-migrate convert run/                          describe the checkpoint
  fs-migrate convert run/ -o merged.pt             one file: model, optimizer and your other entries
  fs-migrate convert 'run/rank*.pt' -o model.safetensors
  fs-migrate convert run/ -o merged/               a torch.distributed.checkpoint folder
  fs-migrate convert run/ -o run16/ --ranks 16     fairscale's files for 16 ranks
  fs-migrate convert llama-13b/ -o one/ --model-parallel 1
  fs-migrate convert run/ -o merged.pt --model my.module:build

Exit status: 0 done, 1 done but with a problem, such as training state that is left out, 2 error."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fs-migrate convert",
        description="Merge or reshard fairscale's FSDP and model-parallel checkpoints. Inputs are never changed.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("shards", nargs="+", metavar="SHARD", help="every rank's file, a pattern or a folder")
    add = parser.add_argument_group("writing").add_argument
    add("-o", "--output", metavar="OUT", help="NAME.pt, NAME.safetensors or a folder; without it, only describe")
    add("--format", choices=["pt", "safetensors", "dcp"], help="where the name of OUT does not say")
    add("--ranks", type=int, metavar="N", help="write fairscale's per-rank files for N ranks into the folder OUT")
    add("--model-parallel", type=int, metavar="N", help="write N model-parallel parts into the folder OUT")
    add("--model-only", action="store_true", help="write the bare state dict, with no dict around it")
    add("--force", action="store_true", help="replace OUT; in a folder, only files of the names that are written")
    add = parser.add_argument_group("reading").add_argument
    add(
        "--model",
        metavar="FACTORY",
        help="package.module:factory or file.py:factory, whose layers tell how tensors were cut and wrapped. "
        "This runs that code",
    )
    add("--weights-key", metavar="KEY", help="where the weights are in your dict, such as state.model")
    add("--metadata-key", metavar="KEY", help="where local_metadata_dict() is in your dict")
    add("--metadata", metavar="FILE", help="a saved local_metadata_dict(), for shards that have none")
    add("--optimizer-files", nargs="+", metavar="FILE", help="the optimizer's state, if it was saved apart")
    add("--param-order", metavar="FILE", help="the names of the optimizer's parameters in its order, one a line")
    add("--keep-rank", type=int, metavar="R", help="whose experts and buffers to keep (default: rank 0's)")
    add("--trust-pickle", action="store_true", help="let the files run code, to keep objects of your own classes")
    return parser


def main(argv: list[str]) -> int:
    options = vars(_parser().parse_args(argv))
    try:
        from fs_compat.convert import ConvertError, convert
    except ImportError as error:
        print_error(f"convert needs torch, and a CPU build is enough: pip install torch ({error})")
        return EXIT_ERROR
    if (order_file := options["param_order"]) is not None:
        try:
            options["param_order"] = _read_names(Path(order_file))
        except (OSError, UnicodeError) as error:
            print_error(f"{order_file} cannot be read: {getattr(error, 'strerror', error)}")
            return EXIT_ERROR
    try:
        with ProgressBar("writing MB") as bar, warnings.catch_warnings(), _cleaning_up_when_terminated():
            warnings.simplefilter("ignore")  # The problems are printed below.
            report = convert(**options, progress=lambda done, total: bar(done // 10**6, total // 10**6))
    except ConvertError as error:
        print_error(str(error))
        return EXIT_ERROR
    except Exception as error:
        print_error(f"the checkpoint could not be converted, and nothing was written: {type(error).__name__}: {error}")
        return EXIT_ERROR
    _print_report(report)
    if (output := options["output"]) is not None:
        print(f"Wrote {report.tensors_written:,} tensors, {report.bytes_written:,} bytes, to {clean(output)}")
    return EXIT_PENDING if report.problems else EXIT_DONE


def _read_names(file: Path) -> list[str]:
    data = file.read_bytes()
    text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    return [line.strip() for line in text.splitlines() if line.strip()]


@contextmanager
def _cleaning_up_when_terminated() -> Iterator[None]:
    """A cluster ends a job with SIGTERM, which would otherwise leave the half-written scratch folder."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _print_report(report: "Report") -> None:
    def places(keys: tuple[str, ...]) -> str:
        return ", ".join(f"under {key!r}" if key else "the whole file" for key in keys) or "none"

    paint = Palette()
    rows = {
        "kind": report.kind,
        "ranks": len(report.files),
        "order": report.order,
        **{f"  rank {rank}": file for rank, file in enumerate(report.files)},
        "model": places(report.models),
        "optimizer": places(report.optimizers),
        "units": report.units or "not recorded",
        "parameters": f"{report.parameters:,}",
        "dtypes": ", ".join(report.dtypes),
        "size": f"{report.bytes_read:,} bytes",
    }
    for label, value in rows.items():
        print(f"{paint(f'{label:<11}', 'bold')} {clean(str(value))}")
    for note in report.notes:
        print(f"{paint('note:', 'cyan')} {clean(note)}")
    for problem in report.problems:
        print(f"{paint('problem:', 'bold', 'yellow')} {clean(problem)}")
