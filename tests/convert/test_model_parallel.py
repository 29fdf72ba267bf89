"""Model-parallel parts, saved by real fairscale at one count and loaded by it at another."""

import contextlib
import itertools
import json
import os
import shutil
import sys

import pytest
import torch
import torch.distributed as dist
from fairscale.nn import model_parallel
from safetensors.torch import load_file
from torch import nn

from fs_compat.convert import ConvertError, convert
from fs_compat.nn import FullyShardedDataParallel
from tests.convert import parallel_models as models
from tests.convert.parallel_models import PARAMS, TOKENS, Fused, Llama, adam, fused, layers_of, sharded_fused, train
from tests.convert.saving import edit
from tests.rewrite.standalone import helpers
from tests.support.equality import TOLERANCE, assert_same
from tests.support.libraries import on_fairscale

COUNTS = (1, 2, 4)
FUSED = f"{models.__name__}:fused"
WQ, WO = "layers.0.attention.wq.weight", "layers.0.attention.wo.weight"


def llama(style):
    return Llama(layers_of("fairscale"), style).bfloat16()


def save(value, folder, name):
    folder.mkdir(exist_ok=True)
    torch.save(value, folder / name)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of the checkpoints, and the logits by model and count. One seed gives one model at any count."""
    folder = tmp_path_factory.mktemp("parts")

    def job(_):
        count, part, logits = dist.get_world_size(), dist.get_rank(), {}
        model_parallel.initialize_model_parallel(count)
        for style, params in PARAMS.items():
            save((model := llama(style)).state_dict(), folder / f"{style}-{count}", f"consolidated.0{part}.pth")
            (folder / f"{style}-{count}/params.json").write_text(json.dumps(params))
            logits[style] = model(TOKENS).detach()
            logits[f"{style} in float32"] = model.float()(TOKENS).detach()
        train(model := fused(), optimizer := adam(model), 2)
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2, "mp_rank": part}
        save(saved, folder / f"fused-{count}", f"last-model_part-{part}.pt")
        logits["fused"] = model(TOKENS).detach()
        train(model, optimizer, 2)
        logits["resumed"] = model(TOKENS).detach()
        if count == 4:
            save_sharded_parts(folder)
        return logits

    return folder, {count: on_fairscale(job, count)[0] for count in COUNTS}


def save_sharded_parts(folder):
    model_parallel.destroy_model_parallel()
    model_parallel.initialize_model_parallel(2)
    shard, part = divmod(dist.get_rank(), 2)
    for name, flatten in {"flat": True, "unflat": False}.items():
        train(model := sharded_fused(flatten=flatten), optimizer := adam(model), 2)
        saved = {"model": model.local_state_dict(), "optimizer": optimizer.state_dict(), "step": 2}
        save(saved, folder / f"{name}-bare", f"last-model_part-{part}-shard{shard}.pt")
        saved["shard_metadata"] = model.local_metadata_dict()
        save(saved, folder / name, f"last-model_part-{part}-shard{shard}.pt")


@pytest.fixture
def copy_of(runs, tmp_path):
    return lambda name: shutil.copytree(runs[0] / name, tmp_path / "in")


@pytest.fixture(scope="module")
def converted(runs, tmp_path_factory):
    """Every model from every count to every count, and what fairscale computes from each."""
    source, folder = runs[0], tmp_path_factory.mktemp("converted")
    for old, new in itertools.product(COUNTS, COUNTS):
        for name, factory in {"llama2": None, "llama3": None, "fused": FUSED}.items():
            report = convert(
                source / f"{name}-{old}", folder / f"{name}-{old}-{new}", model_parallel=new, model=factory
            )
            assert report.problems == ()
    for new in COUNTS:
        convert(source / "flat", folder / f"fused-flat-{new}", model_parallel=new, model=FUSED)
    convert(source / "flat", folder / "shards-4", model_parallel=1, ranks=4, model=FUSED)

    def job(_):
        count, part, logits = dist.get_world_size(), dist.get_rank(), {}
        model_parallel.initialize_model_parallel(count)
        for style, old in itertools.product(PARAMS, COUNTS):
            model = llama(style)
            for parameter in model.parameters():
                nn.init.zeros_(parameter)
            model.load_state_dict(torch.load(folder / f"{style}-{old}-{count}/consolidated.0{part}.pth"))
            logits[style, old] = model(TOKENS).detach()
            logits[f"{style} in float32", old] = model.float()(TOKENS).detach()
        for old in (*COUNTS, "flat"):
            saved = torch.load(folder / f"fused-{old}-{count}/last-model_part-{part}.pt")
            assert saved.get("mp_rank", part) == part
            (model := fused()).load_state_dict(saved["model"])
            (optimizer := adam(model)).load_state_dict(saved["optimizer"])
            logits["fused", old] = model(TOKENS).detach()
            train(model, optimizer, 2)
            logits["resumed", old] = model(TOKENS).detach()
        if count == 4:
            logits["resumed", "shards"] = resume_shards(folder / f"shards-4/last-model_part-0-shard{part}.pt")
        return logits

    return folder, {count: on_fairscale(job, count)[0] for count in COUNTS}


def resume_shards(file):
    model_parallel.destroy_model_parallel()
    model_parallel.initialize_model_parallel(1)
    saved, model = torch.load(file), sharded_fused()
    model.local_state_dict()  # Without a first use, fairscale cannot load nested units.
    model._lazy_init()
    model.load_local_state_dict(saved["model"])
    (optimizer := adam(model)).load_state_dict(saved["optimizer"])
    train(model, optimizer, 2)
    return model(TOKENS).detach()


@pytest.mark.parametrize("new", COUNTS)
def test_fairscale_gives_the_same_logits_and_trains_on(runs, converted, new):
    for (name, old), logits in converted[1][new].items():
        where = f"{name} from {old}"
        if name in PARAMS:  # Each part rounds its own sum, so in bfloat16 fairscale's logits depend on the count.
            assert_same(logits, runs[1][new][name], where=where)
        else:
            assert_same(logits, runs[1][old if old in COUNTS else 2][name], TOLERANCE[torch.float32], where)


@pytest.mark.parametrize("style", PARAMS)
def test_the_files_are_those_that_fairscale_saves_and_no_larger(runs, converted, style):
    for old, new in itertools.product(COUNTS, COUNTS):
        ours, theirs = converted[0] / f"{style}-{old}-{new}", runs[0] / f"{style}-{new}"
        assert sorted(file.name for file in ours.iterdir()) == sorted(file.name for file in theirs.iterdir())
        assert (ours / "params.json").read_bytes() == (theirs / "params.json").read_bytes()
        for file in ours.glob("*.pth"):
            assert_same(state := torch.load(file), torch.load(theirs / file.name))
            assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in state.values())


@pytest.mark.parametrize("count", [2, 4])
def test_merging_then_splitting_returns_the_same_bits(runs, converted, tmp_path, count):
    convert(converted[0] / f"fused-{count}-1", tmp_path / "out", model_parallel=count, model=fused)
    for file in (runs[0] / f"fused-{count}").iterdir():
        assert_same(saved := torch.load(tmp_path / "out" / file.name), torch.load(file))
        assert saved["model"]["head.weight"].data_ptr() == saved["model"]["table.weight"].data_ptr()


@pytest.mark.parametrize("style", PARAMS)
def test_only_a_merged_model_remembers_an_embedding_that_params_json_leaves_open(runs, copy_of, refused, style):
    folder = copy_of(f"{style}-2")
    (folder / "params.json").write_text(json.dumps(PARAMS[style] | {"vocab_size": 24, "rope_theta": 10000}))
    for file in folder.glob("*.pth"):
        edit(file, lambda state: state.pop("rope.freqs", None))
    convert(folder, one := folder.with_name("one"), model_parallel=1)
    convert(one, folder.with_name("two"), model_parallel=2)
    assert_same(*(torch.load(each / "consolidated.01.pth") for each in (folder.with_name("two"), folder)))
    torch.save(dict(torch.load(one / "consolidated.00.pth")), one / "consolidated.00.pth")
    text = refused(one, "--model-parallel", 2, "-o", folder.with_name("out"))
    assert "'tok_embeddings.weight' is unknown" in text and "--model" in text


def test_a_download_of_llama_becomes_one_model(runs, copy_of, command, tmp_path, monkeypatch):
    monkeypatch.setattr("fs_compat._shards.pieces.BLOCK_BYTES", 200)  # Rows are then woven in several blocks.
    folder, whole = copy_of("llama2-4"), torch.load(runs[0] / "llama2-1/consolidated.00.pth")
    (folder / "params.json").write_text(json.dumps(PARAMS["llama2"] | {"n_kv_heads": None}), encoding="utf-16")
    for name in ("checklist.chk", "tokenizer.model"):
        (folder / name).write_text(name)
    edit(folder / "consolidated.01.pth", lambda state: state.update({WO: whole[WO].chunk(4, 1)[1]}))  # a view
    status, text = command(folder, "-o", tmp_path / "model.safetensors")
    assert status == 0 and "4 model-parallel parts" in text
    assert f"parameters  {sum(tensor.numel() for tensor in whole.values()):,}" in text
    assert_same(dict(sorted(load_file(tmp_path / "model.safetensors").items())), dict(sorted(whole.items())))
    status, text = command(folder, "--model-parallel", 2, "-o", tmp_path / "two")
    assert status == 0 and "checklist.chk is not copied" in text
    assert (tmp_path / "two/tokenizer.model").read_text() == "tokenizer.model"
    assert not (tmp_path / "two/checklist.chk").exists()


def initialising():
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model_parallel.initialize_model_parallel(2)
    return fused().cuda().to(torch.cuda.current_device())


@pytest.mark.parametrize(
    "factory",
    [initialising, lambda: Fused(layers_of("fs_compat")), lambda: Fused(helpers())],
    ids=["fairscale, started by the factory", "fs_compat", "helpers"],
)
def test_any_library_s_layers_tell_the_cuts_of_files_named_by_rank(converted, copy_of, tmp_path, factory):
    for file in (folder := copy_of("fused-2")).iterdir():
        file.rename(folder / f"rank{file.stem[-1]}.pt")
    assert "to build the model" in convert(folder, tmp_path / "out.pt", model=factory).notes[0]
    assert_same(torch.load(tmp_path / "out.pt"), torch.load(converted[0] / "fused-2-1/last-model_part-0.pt"))
    assert not dist.is_initialized() and not model_parallel.initialize.model_parallel_is_initialized()


@pytest.mark.parametrize(("name", "library"), [("flat", "fairscale"), ("flat", "fs_compat"), ("unflat", "fairscale")])
def test_sharded_parts_with_no_metadata(runs, tmp_path, name, library):
    def factory():
        return sharded_fused(library, flatten=name == "flat")

    convert(runs[0] / f"{name}-bare", tmp_path / "bare.pt", model=factory)
    convert(runs[0] / name, tmp_path / "described.pt", model=fused)
    assert_same(merged := torch.load(tmp_path / "bare.pt"), torch.load(tmp_path / "described.pt"))
    whole = torch.load(runs[0] / "fused-1/last-model_part-0.pt")
    assert_same(dict(sorted(merged["model"].items())), dict(sorted(whole["model"].items())), TOLERANCE[torch.float32])


def test_code_that_imports_fairscale_is_built_where_it_is_not_installed(runs, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "fairscale"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "fairscale", None)
    assert convert(runs[0] / "fused-2", model=FUSED).parameters == convert(runs[0] / "fused-1").parameters


def test_a_model_is_not_built_inside_a_running_group(runs):
    def job(_):
        with pytest.raises(ConvertError, match="before init_process_group"):
            convert(runs[0] / "fused-2", model=FUSED)

    on_fairscale(job, 1)


def test_a_fused_layer_with_no_stride_is_refused_until_it_is_told(runs, converted, tmp_path):
    def told():
        model = Fused(layers_of("fairscale"), stride=1)
        model.block.mix.stride = (32, 32, 32)
        return model

    with pytest.raises(ConvertError, match=r"'block.mix.weight' is unknown.*`stride`"):
        convert(runs[0] / "fused-2", tmp_path / "out.pt", model=lambda: Fused(layers_of("fairscale"), stride=1))
    convert(runs[0] / "fused-2", tmp_path / "out.pt", model=told)
    assert_same(torch.load(tmp_path / "out.pt"), torch.load(converted[0] / "fused-2-1/last-model_part-0.pt"))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"mix": (8, 24), "back": (8, 8), "up": (8, 24), "back2": (24, 8)}, "'mix.weight' is unknown"),
        ({"mix": (8, 24)}, "'mix.weight' is unknown"),
        ({"mix": (8, 12), "back": (8, 8)}, "'mix.weight' is unknown"),  # with grouped keys and values
        ({"w_kv": (8, 4), "back": (8, 8)}, "'w_kv.weight' is unknown"),
        ({"up": (8, 8), "experts": (8, 8)}, "mixture of experts"),
        ({"q": (8, 8), "k": (8, 4), "back": (8, 8), "up": (8, 24), "back2": (24, 8), "gate": (8, 24)}, None),
    ],
)
def test_layers_that_may_be_fused_or_experts(tmp_path, names, message):
    def factory():
        model, layers = nn.ModuleDict(), layers_of("fs_compat")
        for name, sizes in names.items():
            if name == "experts":
                model[name] = nn.ModuleList([nn.Linear(*sizes)])
            elif name.startswith("back"):
                model[name] = layers.RowParallelLinear(*sizes, input_is_parallel=True)
            else:
                model[name] = layers.ColumnParallelLinear(*sizes, gather_output=False)
        return model

    torch.save(factory().state_dict(), tmp_path / "in.pt")
    with pytest.raises(ConvertError, match=message) if message else contextlib.nullcontext():
        convert(tmp_path / "in.pt", tmp_path / "out", model_parallel=2, model=factory)
    assert (tmp_path / "out/model_part-1.pt").exists() == (message is None)


def test_a_plain_embedding_in_llama_stays_whole(copy_of, tmp_path):
    table = torch.rand(24, 32)
    in_all(lambda state: state.update({"tok_embeddings.weight": table}))(folder := copy_of("llama3-2"))
    convert(folder, tmp_path / "one", model_parallel=1)
    convert(tmp_path / "one", tmp_path / "two", model_parallel=2)
    assert_same(*(torch.load(each / "consolidated.01.pth") for each in (tmp_path / "two", folder)))


def test_what_cannot_be_cut_is_left_out_as_a_problem(copy_of, command, tmp_path):
    def add(saved):
        saved["average"] = list(saved["model"].values())
        saved["optimizer"]["state"][0]["norm"] = saved["model"]["table.weight"].norm()
        saved["mask"] = torch.eye(3)

    for file in (folder := copy_of("fused-2")).iterdir():
        edit(file, add)
    status, text = command(folder, "--model", FUSED, "-o", tmp_path / "out.pt")
    assert status == 1 and "'average' is left out" in text and "its own 'norm' for 'table.weight'" in text
    assert list(torch.load(tmp_path / "out.pt")) == ["model", "step", "mp_rank", "mask"]


def test_an_optimizer_in_an_order_of_its_own(runs, copy_of, command, tmp_path):
    names = list(torch.load(runs[0] / "llama2-1/consolidated.00.pth"))[:-1]  # without rope.freqs
    first, second = names.index(WQ), names.index(WO)
    names[first], names[second] = WO, WQ
    for file in (folder := copy_of("llama2-2")).glob("*.pth"):
        weights = torch.load(file)
        state = {place: {"exp_avg": 2 * weights[name]} for place, name in enumerate(names)}
        torch.save({"model": weights, "optimizer": {"state": state, "param_groups": [{"params": list(state)}]}}, file)
    status, text = command(folder, "-o", tmp_path / "without.pt")
    assert status == 1 and f"{WQ!r} has another shape" in text
    convert(folder, tmp_path / "out.pt", param_order=names)
    merged = torch.load(tmp_path / "out.pt")
    for place, name in enumerate(names):
        assert_same(merged["optimizer"]["state"][place]["exp_avg"], 2 * merged["model"][name])


def test_optimizer_files_of_each_part(converted, copy_of, tmp_path):
    for file in list((folder := copy_of("fused-2")).iterdir()):
        edit(file, lambda saved, name=file.name: torch.save(saved.pop("optimizer"), folder / f"adam-{name}"))
    convert(folder / "last*", tmp_path / "out.pt", model=fused, optimizer_files=folder / "adam*")
    expected = torch.load(converted[0] / "fused-2-1/last-model_part-0.pt")["optimizer"]
    assert_same(torch.load(tmp_path / "out.pt")["optimizer"], expected)


def in_part(index, change):
    return lambda folder: edit(sorted(folder.glob("*.pt*"))[index], change)


def in_all(change):
    return lambda folder: [edit(file, change) for file in folder.glob("*.pt*")]


def without(*patterns):
    return lambda folder: [file.unlink() for pattern in patterns for file in folder.glob(pattern)]


def copied(source, target):
    return lambda folder: shutil.copy(folder / f"consolidated.0{source}.pth", folder / f"consolidated.0{target}.pth")


def with_params(text):
    return lambda folder: (folder / "params.json").write_text(text)


def renamed(old, new):
    return in_all(lambda state: state.update({new: state.pop(old)}))


LLAMA_FAULTS = [
    (without("*01.pth"), "missing: the numbering skips", "consolidated.01.pth"),
    (without("*03.pth"), "missing", "consolidated.03.pth"),
    (without("*0[123].pth"), "missing", "consolidated.01.pth"),
    (copied(1, 2), "consolidated.02.pth repeats", "consolidated.01.pth"),
    (copied(1, 4), "repeated", "consolidated.04.pth"),
    (in_part(2, lambda state: state.pop(WQ)), "consolidated.02.pth is not a model-parallel part", WQ),
    (in_part(2, lambda state: state.update({WQ: state[WQ].float()})), "consolidated.02.pth is not", "float32"),
    (in_part(3, lambda state: state["norm.weight"].add_(1)), "'norm.weight' should be the same", "03.pth disagrees"),
    (in_all(lambda state: state["output.weight"].copy_(torch.eye(6, 32))), "'output.weight' is the same", "--model"),
    (renamed(WQ, "layers.0.attention.wqkv.weight"), "'layers.0.attention.wqkv.weight' differs", "--model"),
    (renamed(WQ, "layers.0.feed_forward.experts.0.w1.weight"), "mixture of experts", "experts.0.w1"),
    (in_all(lambda state: state.update({WQ: state[WQ].to(torch.int8)})), "quantised", WQ),
    (in_all(lambda state: state.update({WQ: state[WQ].to(torch.float8_e4m3fn)})), "quantised", WQ),
    (without("params.json"), "params.json cannot be read", "--model"),
    (with_params('{"dim": 32,'), "params.json cannot be read", "line 1"),
    (with_params('{"dim": 32, "n_heads": "8"}'), "params.json cannot be read", "'n_heads'"),
    (with_params('{"dim": 64, "n_heads": 8}'), "params.json is another model's", "dim of 64"),
    (with_params('{"dim": 32, "n_heads": 8}'), "wk.weight", "another model's"),
]


@pytest.mark.parametrize(("spoil", "cause", "name"), LLAMA_FAULTS)
def test_bad_parts_of_llama(copy_of, refused, tmp_path, spoil, cause, name):
    spoil(folder := copy_of("llama3-4"))
    for text in (refused(folder), refused(folder, "--model-parallel", 2, "-o", tmp_path / "out")):
        assert cause in text and name in text


@pytest.mark.parametrize(
    ("source", "spoil", "factory", "message"),
    [
        ("fused-2", without(), None, "'table.weight' differs between the model-parallel parts"),
        ("fused-4", without("*part-1.pt"), None, "there is no last-model_part-1.pt"),
        ("flat", without("*part-1-shard1.pt"), None, "part 1 has only"),
        ("flat-bare", without(), None, "Pass --model"),
        ("flat-bare", without(), "tests.convert.saving:Network", "outermost FSDP unit"),
        ("flat", without("*part-1-*"), FUSED, "part is missing, such as last-model_part-1.pt"),
        ("fused-2", in_part(1, lambda saved: saved.update(step=3)), FUSED, "its 'step' is 3, not 2"),
        (
            "fused-2",
            in_part(1, lambda saved: saved["optimizer"]["state"][0]["step"].add_(1)),
            FUSED,
            "optimizer's step",
        ),
        ("fused-2", in_part(0, lambda saved: saved.update(mp_rank=2)), FUSED, "not parts in order"),
        ("fused-2", without(), "nowhere:build", "nowhere cannot be imported"),
        ("fused-2", without(), f"{models.__name__}:dying", "ended its process"),
    ],
)
def test_bad_parts_of_other_models(copy_of, refused, source, spoil, factory, message):
    spoil(folder := copy_of(source))
    assert message in refused(folder, *(["--model", factory] if factory else []))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("llama3-2", [8], "'layers.0.attention.wk.weight' has 4 heads, which 8 parts do not divide"),
        ("fused-2", [8, "--model", FUSED], "'block.mix.weight' has 4 heads"),
        ("fused-1", [2], "nothing says whether or how 'table.weight'"),
        ("llama3-2/consolidated.00.pth", [1], "consolidated.01.pth too"),
        ("llama3-4/consolidated.0[01].pth", [1], "consolidated.02.pth"),
        ("llama3-2", [0], "at least 1"),
        ("llama3-2", [2, "--ranks", 2], "FSDP's shards"),
    ],
)
def test_what_cannot_be_written(runs, refused, tmp_path, source, options, message):
    assert message in refused(runs[0] / source, "-o", tmp_path / "out", "--model-parallel", *options)


def test_a_size_that_the_parts_do_not_divide(copy_of, refused, tmp_path):
    in_all(lambda state: state.update({"output.weight": state["output.weight"][:23]}))(folder := copy_of("llama2-1"))
    assert "'output.weight' has 23 rows" in refused(folder, "--model-parallel", 2, "-o", tmp_path / "out")


def test_shards_that_could_be_of_one_part_or_of_two(tmp_path):
    def factory():
        layer = layers_of("fs_compat").ColumnParallelLinear(4, 8)
        return FullyShardedDataParallel(layer)

    for rank in range(2):
        save({"flat_param_0": torch.rand(20)}, tmp_path / "in", f"rank{rank}.pt")
    with pytest.raises(ConvertError, match="or of 2 model-parallel parts"):
        convert(tmp_path / "in", model=factory)
