"""What only --unsafe rewrites."""

from tests.support.before_and_after import assert_same_results, rewrite
from tests.support.legacy_programs import Program

SHARDED_DDP = """
    from fairscale.nn import ShardedDataParallel
    from fairscale.optim import OSS

    net = mlp()
    optimizer = OSS(net.parameters(), torch.optim.AdamW, lr=0.01, eps=1e-3)
    model = ShardedDataParallel(net, optimizer, reduce_buffer_size=0, broadcast_buffers=False)
    train(model, optimizer)
    save(model)
    """


def test_sharded_ddp_becomes_ddp_with_zero_and_says_what_that_costs(bench, tmp_path):
    original = Program("sharded DDP", SHARDED_DDP).write(tmp_path / "original")
    result = rewrite(original, tmp_path / "rewritten", "fsdp2", "--unsafe")
    assert not result.libraries and "needs more memory" in result.report
    assert_same_results(bench.run(result.project), bench.run(original, with_fairscale=True))
