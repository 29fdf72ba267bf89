"""With --unsafe, the result says which of the overruled doubts the run went through."""

import json

from tests.verify.projects import write

TRAIN = """
import sys
import torch
from fairscale.nn import FullyShardedDataParallel as FSDP
from tracking import watch

torch.distributed.init_process_group("nccl")
model = FSDP(torch.nn.Linear(3, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
watch(model)
model(torch.ones(3)).sum().backward()
optimizer.step()
if "--export" in sys.argv:
    watch(model, export=True)
"""


def test_each_doubt_is_said_to_have_run_or_not(run, project, tmp_path):
    write(project, {"train.py": "import sys; sys.path.append(sys.argv[1])" + TRAIN})
    write(tmp_path, {"installed/tracking.py": "def watch(model, export=False): pass"})

    def output(*options):
        options = ["--unsafe", "--target", "fsdp1", "--ranks", "1", *options]
        status, text, _ = run(project, *options, "--", "train.py", tmp_path / "installed")
        assert status == 0, text
        return text

    doubts = json.loads(output("--output-format", "json"))["doubts"]
    assert [(doubt["file"], doubt["line"], doubt["ran"]) for doubt in doubts] == [
        ("train.py", 10, True),
        ("train.py", 14, False),
    ]
    lines = output().partition("The run went through 1 of 2 doubts that --unsafe overruled:\n")[2].splitlines()
    assert lines[0].startswith(f"  - train.py:14 did NOT run: {doubts[1]['code']} ")
    assert lines[1].startswith("  - train.py:10 ran: ")
