"""The runtime's pages say what the code does."""

import re

import torch.distributed as dist

from tests.runtime import support_page
from tests.runtime.suite import every_engine, run


def test_the_support_page_is_in_step_with_the_tables():
    assert support_page.PAGE.read_text(encoding="utf-8") == support_page.render(), support_page.__doc__


@every_engine
def test_the_examples_run(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = support_page.PAGE.with_name("runtime.md").read_text(encoding="utf-8")

    def job(lib):
        dist.init_process_group = lambda backend: None  # These ranks have their group already.
        scope = {}
        for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(example, scope)
        return scope["loss"].item(), len(scope["optimizer"].state)

    for loss, shards in run(job, engine, 2):
        assert loss < 0.1 and shards == 3
    assert {path.name for path in tmp_path.iterdir()} == {"whole.pt", "rank0.pt", "rank1.pt"}
