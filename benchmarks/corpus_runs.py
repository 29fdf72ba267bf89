"""Run real projects on fairscale and then without it, unedited and after fs-migrate, and compare the results.

    python benchmarks/corpus_runs.py FOLDER --without-fairscale OTHER_ENV/bin/python

FOLDER holds these wheels, each unpacked into the folder named here:

    llama_models   llama-models 0.2.0
    torchscale     torchscale 0.3.0
    ai2_tango      ai2-tango 1.3.2

This environment needs fairscale, the other must lack it, and both need fs-compat and what the projects import
(timm 0.6.13, and ai2-tango's dependencies). Everything runs on the CPU at 2 ranks. FOLDER is not changed.
"""

import argparse
import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))
from tests.support.equality import TOLERANCE  # noqa: E402
from tests.support.ranks import on_ranks  # noqa: E402


def train(model, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    data, results = torch.Generator().manual_seed(dist.get_rank()), {}
    for step in range(4):
        optimizer.zero_grad()
        loss = loss_of(torch.randint(32, (3, 6), generator=data))
        loss.backward()
        optimizer.step()
        results[f"loss {step}"] = loss.detach()
    return results


def whole_weights(model):
    if hasattr(model, "local_state_dict"):
        return dict(model.state_dict())
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def llama_models(library):
    """A prompt and three steps of decoding with Llama 3's transformer."""
    from llama_models.llama3 import model as llama

    llama.fs_init.initialize_model_parallel(2)
    sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 32, "multiple_of": 8}
    model = llama.Transformer(llama.ModelArgs(**sizes, max_batch_size=2, max_seq_len=16))
    torch.manual_seed(dist.get_rank())
    model.load_state_dict({key: 0.3 * torch.randn_like(value) for key, value in model.state_dict().items()})
    tokens, position, results = torch.arange(10).view(2, 5), 0, {}
    for step in range(4):
        logits = results[f"logits {step}"] = model(tokens, position).clone()
        tokens, position = logits[:, -1:].argmax(-1), position + tokens.shape[1]
    return results


def torchscale(library):
    """An encoder that wraps and checkpoints its own layers. Its caller brings `enable_wrap`, from the same library."""
    from torchscale.architecture import encoder
    from torchscale.architecture.config import EncoderConfig

    if encoder.wrap.__module__.startswith("torch."):
        from torch.distributed.fsdp import fully_shard as shard
        from torch.distributed.fsdp.wrap import enable_wrap
    else:
        enable_wrap, shard = library.enable_wrap, library.FullyShardedDataParallel
    sizes = {"encoder_embed_dim": 16, "encoder_attention_heads": 2, "encoder_ffn_embed_dim": 32, "encoder_layers": 2}
    config = EncoderConfig(**sizes, vocab_size=32, dropout=0.1, fsdp=True, checkpoint_activations=True)
    with enable_wrap(wrapper_cls=shard):
        model = shard(encoder.Encoder(config, embed_tokens=nn.Embedding(32, 16)))

    def loss_of(tokens):
        return nn.functional.cross_entropy(model(src_tokens=tokens)["encoder_out"].flatten(0, 1), tokens.flatten())

    return train(model, loss_of) | whole_weights(model)


def ai2_tango(library):
    """`with_wrapped_modules`, with sharding and offloaded checkpoints."""
    from tango.integrations.fairscale import FSDPConfig, with_wrapped_modules

    blocks = [nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Dropout(0.1), nn.Linear(24, 16)) for _ in range(3)]
    config = FSDPConfig()
    plain = nn.Sequential(nn.Embedding(32, 16), nn.Sequential(*blocks), nn.Linear(16, 32))
    model = config.wrap(with_wrapped_modules(plain, {r"1\.\d"}, config, activation_checkpointing=True))
    results = train(model, lambda tokens: nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()))
    return results | whole_weights(model)


# A project's job, and the module to import before the ranks are forked.
PROJECTS = {
    "llama_models": (llama_models, "llama_models.llama3.model"),
    "torchscale": (torchscale, "torchscale.architecture.encoder"),
    "ai2_tango": (ai2_tango, "tango.integrations.fairscale"),
}


def work(way, project, folder, output):
    """Run one project in one way, in an interpreter of its own."""
    if way == "fairscale":
        importlib.import_module("codemods.verify.probe.fairscale_on_cpu").install()
    elif importlib.util.find_spec("fairscale"):
        sys.exit(f"{sys.executable} has fairscale")
    if way == "install":
        importlib.import_module("fs_compat").install()
    if way in ("fsdp2", "fsdp1"):  # These two features must be on plain torch.
        sys.modules["fs_compat.nn.model_parallel"] = sys.modules["fs_compat.nn.checkpoint.checkpoint_activations"] = (
            None
        )
    sys.path.insert(0, folder)
    job, module = PROJECTS[project]
    importlib.import_module(module)
    library = importlib.import_module("fairscale.nn" if way in ("fairscale", "install") else "fs_compat.nn")
    torch.save(on_ranks(lambda: job(library), 2), output)


def run(python, way, project, folder, scratch):
    output = scratch / "results.pt"
    code = "import corpus_runs, sys; corpus_runs.work(*sys.argv[1:])"
    command = [python, "-B", "-c", code, way, project, folder.resolve(), output]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT / "benchmarks", env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{project} ({way}) failed:\n{done.stderr}")
    return torch.load(output)


def migrated_copy(folder, target, scratch):
    copy = shutil.copytree(folder, scratch / target)
    done = subprocess.run([sys.executable, "-m", "codemods", "--target", target, copy], capture_output=True, text=True)
    if done.returncode > 1:
        raise RuntimeError(f"fs-migrate failed on {folder}:\n{done.stdout}{done.stderr}")
    return copy


def largest_difference(ranks, expected_ranks):
    differences = []
    for results, expected in zip(ranks, expected_ranks, strict=True):
        if [(key, value.shape) for key, value in results.items()] != [(k, v.shape) for k, v in expected.items()]:
            return torch.inf
        differences += [(results[key] - value).abs().max() for key, value in expected.items()]
    return torch.stack(differences).max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--without-fairscale", metavar="PYTHON", required=True, type=os.path.abspath)
    parser.add_argument("--project", choices=PROJECTS, action="append", help="all of them by default")
    parser.add_argument("--target", action="append", help="of fs-migrate; fsdp2 and compat by default")
    args = parser.parse_args()
    projects = args.project or PROJECTS
    if missing := [project for project in projects if not (args.folder / project).is_dir()]:
        parser.error(f"{args.folder} lacks {', '.join(missing)}")

    print("| Project | Without fairscale | Largest difference |\n|---|---|---|")
    differences = []
    for project in projects:
        with tempfile.TemporaryDirectory() as name:
            folder, scratch = args.folder / project, Path(name)
            expected = run(sys.executable, "fairscale", project, folder, scratch)
            ways = {"unedited, under `install()`": ("install", folder)}
            for target in args.target or ["fsdp2", "compat"]:
                ways[f"after `fs-migrate --target {target}`"] = (target, migrated_copy(folder, target, scratch))
            for label, (way, source) in ways.items():
                results = run(args.without_fairscale, way, project, source, scratch)
                differences.append(largest_difference(results, expected))
                print(f"| {project} | {label} | {differences[-1]:.1e} |", flush=True)
    return int(not all(difference <= TOLERANCE[torch.float32] for difference in differences))


if __name__ == "__main__":
    sys.exit(main())
