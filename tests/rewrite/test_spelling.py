"""What code on plain torch looks like. That it behaves alike is shown by running it, in tests/hazards."""

import pytest

from tests.rewrite.support import assert_becomes, assert_unchanged, rewritten

WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"


def test_options_keep_their_comments_and_are_aligned_anew(tmp_path):
    before = """
        import torch
        import torch.distributed as dist
        from fairscale.nn import FullyShardedDataParallel as FSDP

        model = FSDP(torch.nn.Linear(2, 2),
                     reshard_after_forward=not zero2,  # faster
                     flatten_parameters=True,  # always
                     process_group=dist.group.WORLD,
                     bucket_cap_mb=3)
        """
    after = """
        import torch
        from torch.distributed.fsdp import fully_shard


        def shard(): ...


        model = shard(
            torch.nn.Linear(2, 2),
            reshard_after_forward=None if not zero2 else False,  # faster
            # always
        )
        """
    assert_becomes(tmp_path, before, after)


def test_a_comment_inside_a_dropped_value_moves_above_the_statement(tmp_path):
    before = """
        from fairscale.nn import FullyShardedDataParallel as FSDP
        from torch import nn
        model = FSDP(nn.Linear(2, 2), bucket_cap_mb=(  # tuned
            3))
        """
    after = """
        import torch
        from torch import nn
        from torch.distributed.fsdp import fully_shard


        def shard(): ...


        # tuned
        model = shard(nn.Linear(2, 2))
        """
    assert_becomes(tmp_path, before, after)


def test_a_guarded_import_goes_with_its_fallback(tmp_path):
    template = """
        import torch

        try:
            from {}
            HAS_FAIRSCALE = True
        except ImportError:
            {name} = None
            HAS_FAIRSCALE = False

        if {name} is not None:
            model = {name}(torch.nn.Linear(1, 1))
        """
    before = template.format("fairscale.nn import FullyShardedDataParallel as FSDP", name="FSDP")
    after = """
        import torch
        from torch.distributed.fsdp import fully_shard

        HAS_FAIRSCALE = True


        def shard(): ...


        if shard is not None:
            model = shard(torch.nn.Linear(1, 1))
        """
    assert_becomes(tmp_path, before, after)


def test_imports_that_share_a_line(tmp_path):
    before = """
        import torch; from fairscale.nn import FullyShardedDataParallel as FSDP; A, B = (
            1, 2)
        model = FSDP(torch.nn.Linear(A, B))
        """
    after = """
        from torch.distributed.fsdp import fully_shard


        def shard(): ...


        import torch; A, B = (
            1, 2)
        model = shard(torch.nn.Linear(A, B))
        """
    assert_becomes(tmp_path, before, after)


def test_a_dead_helper_keeps_an_import_of_its_own(tmp_path):
    template = """
        import torch
        {}

        def never_called():{}
            return wrap()

        model = {}(torch.nn.Linear(1, 1))
        """
    before = template.format("from fairscale.nn import FullyShardedDataParallel as FSDP, wrap", "", "FSDP")
    helper = "\n\n\n        def shard(): ...\n"
    local = "\n            from fs_compat.nn import wrap\n"
    after = template.format(f"from torch.distributed.fsdp import fully_shard{helper}", local, "shard")
    assert assert_becomes(tmp_path, before, after).codes == ["FS403", "FS456"]


def test_helpers_follow_the_files_indentation(tmp_path):
    source = "from fairscale.nn import checkpoint_wrapper\nimport torch\n"
    source += "def f(off):\n\tcheckpoint_wrapper(torch.nn.GELU(), off)\n"
    text = rewritten(tmp_path, source).text
    assert "\n\treturn module\n" in text
    assert "\n " not in text


def test_torchs_own_spellings_of_2022(tmp_path):
    before = f"""
        from functools import partial

        from {WRAPPER} import (
            apply_activation_checkpointing_wrapper,
            checkpoint_wrapper,
        )

        plain = partial(checkpoint_wrapper, offload_to_cpu=False, checkpoint_impl=impl)
        offloading = partial(checkpoint_wrapper, offload_to_cpu=True)
        apply_activation_checkpointing_wrapper(model, checkpoint_wrapper_fn=plain)
        """
    after = f"""
        from functools import partial

        from {WRAPPER} import (
            apply_activation_checkpointing,
            checkpoint_wrapper,
            offload_wrapper,
        )

        plain = partial(checkpoint_wrapper, checkpoint_impl=impl)
        offloading = lambda module: offload_wrapper(checkpoint_wrapper(module))
        apply_activation_checkpointing(model, checkpoint_wrapper_fn=plain)
        """
    assert_unchanged(tmp_path, before, "compat")
    assert_becomes(tmp_path, before, after)


OSS_SCRIPT = """
    import torch
    from {}

    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = {}
    optimizer.{}
    """


def test_oss_becomes_torchs_optimizer(tmp_path):
    before = OSS_SCRIPT.format(
        "fairscale.optim import OSS", "OSS(params, lr=1, group=g)", "consolidate_state_dict(recipient_rank=0)"
    )
    after = OSS_SCRIPT.format(
        "torch.distributed.optim import ZeroRedundancyOptimizer",
        "ZeroRedundancyOptimizer(\n        params, optimizer_class=torch.optim.SGD, lr=1, process_group=g\n    )",
        "consolidate_state_dict(to=0)",
    )
    assert_becomes(tmp_path, before, after)


@pytest.mark.parametrize("use", ["refresh_trainable()", "optim.step()", "consolidate_state_dict(-1)"])
def test_oss_members_that_torch_lacks_hold_it_back(tmp_path, use):
    before = OSS_SCRIPT.format("fairscale.optim import OSS", "OSS(params, torch.optim.Adam)", use)
    assert assert_becomes(tmp_path, before, before.replace("fairscale", "fs_compat")).codes == ["FS201"]


def test_oss_is_held_back_by_an_iterator_inside_a_group(tmp_path):
    before = OSS_SCRIPT.format("fairscale.optim import OSS", 'OSS([{"params": net.parameters()}], lr=1)', "step()")
    assert assert_becomes(tmp_path, before, before.replace("fairscale", "fs_compat")).codes == ["FS302"]


def test_the_report_says_when_the_other_target_would_get_through(tmp_path):
    source = """
        import torch
        from fairscale.nn import FullyShardedDataParallel as FSDP
        FSDP(torch.nn.Linear(1, 1)).apply(lambda module: None)
        """
    [finding] = rewritten(tmp_path, source).analysis.findings
    assert finding.message.endswith("--target fsdp1 would get through")
    assert rewritten(tmp_path, source, "fsdp1").codes == []


@pytest.mark.parametrize(
    "escape",
    [
        "other.run(**locals())",
        "atexit.register(lambda: model)",
        "args.model = model",
        "other.run(State(model))",
        "State(model)._asdict()",
    ],
)
def test_a_model_that_slips_out_sideways_is_held_back(tmp_path, escape):
    source = (
        "import atexit, typing, other, torch\nfrom fairscale.nn import FullyShardedDataParallel as FSDP\n"
        "class State(typing.NamedTuple):\n    model: object\n"
        f"args = other.parse().args\nmodel = FSDP(torch.nn.Linear(1, 1))\n{escape}\n"
    )
    assert assert_becomes(tmp_path, source, source.replace("fairscale", "fs_compat")).codes


def test_a_module_that_acts_on_import_stays_imported(tmp_path):
    source = "import torch\nfrom library import shard\nshard(torch.nn.GELU())\n# file: library.py\n"
    source += "from fairscale.nn import FullyShardedDataParallel as shard\nprint('configured')\n"
    assert assert_becomes(tmp_path, source, source.replace("fairscale", "fs_compat")).codes == ["FS204"]


def test_code_that_is_too_much_to_follow_is_held_back_unless_unsafe(tmp_path):
    source = "import torch\nfrom fairscale.nn import FullyShardedDataParallel as F\ndef f0(x): return x\n"
    source += "".join(f"def f{n + 1}(x): return f{n}(f{n}(x))\n" for n in range(15))
    source += "f15(F(torch.nn.GELU(), reshard_after_forward=True, flatten_parameters=False))\n"
    assert rewritten(tmp_path, source).codes == ["FS208"]
    assert "f15(shard(torch.nn.GELU(), flat=False))" in rewritten(tmp_path, source, unsafe=True).text
