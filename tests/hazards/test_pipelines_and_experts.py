"""Pipe, the experts and AdaScale go to fs_compat, and take along what could not work beside them on plain torch."""

import dataclasses

from tests.support.legacy_programs import each, hazard

PIPE = "from fairscale.nn import Pipe\n"
ADASCALE = "from fairscale.optim import OSS, AdaScale\n"
PROGRAMS = [
    hazard(
        "a pipe with dropout",
        PIPE + "fit(Pipe(nn.Sequential(mlp(), nn.Dropout(), mlp()), [2, 1], devices=['cpu'] * 2, chunks=3))",
        "fs_compat FS467",
    ),
    hazard(
        "a layer that asks for the pipe's pass",
        """
        from fairscale.nn.pipe import Pipe, is_recomputing

        class Loud(nn.Linear):
            def forward(self, x):
                print(is_recomputing())
                return super().forward(x)

        fit(Pipe(nn.Sequential(checkpoint_wrapper(mlp()), Loud(8, 8)), [1, 1], devices=["cpu"] * 2, chunks=2))
        """,
        "fs_compat FS467",
    ),
    hazard(
        "experts in a sharded model",
        """
        from fairscale.nn import MOELayer, Top2Gate

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem, self.experts = mlp(), MOELayer(Top2Gate(8, 2), mlp())

            def forward(self, x):
                return self.experts(self.stem(x)[None]) + self.experts.l_aux

        fit(FSDP(Net()))
        """,
        "fs_compat FS203",
    ),
    hazard(
        "AdaScale over the sharded optimizer",
        ADASCALE + "model = nn.parallel.DistributedDataParallel(mlp())\n"
        "train(model, AdaScale(OSS(model.parameters(), lr=0.1)))",
        "fs_compat FS202 FS468",
    ),
]


@each([dataclasses.replace(program, same_savings=False) for program in PROGRAMS])
def test_same_results(bench, program, target):
    bench.check(program, target)
