"""What was read from the files of one model-parallel part. `_reading.py` fills it in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fs_compat._containers import children
from fs_compat.convert._factory import Factory
from fs_compat.convert._models import Model, count_elements
from fs_compat.convert._optimizer import Optimizer
from fs_compat.convert._paths import Source
from fs_compat.convert._report import some
from fs_compat.convert._tree import KeyPath, get, same_value, show, without
from fs_compat.convert._unpickle import MadePlain

RANK_KEYS = ("rank", "global_rank", "world_rank", "shard_id")  # where users record which rank saved a file


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    weights_key: str | None = None
    metadata_key: str | None = None
    metadata: Source | None = None
    optimizer_files: Source | Sequence[Source] | None = None
    param_order: Sequence[str] | None = None
    keep_rank: int | None = None
    trust_pickle: bool = False
    model: Factory | None = None


@dataclass
class Checkpoint:
    files: list[Path] = field(default_factory=list)  # one for each rank
    other_files: list[Path] = field(default_factory=list)  # of --metadata and --optimizer-files
    order: str = ""  # what the order of `files` rests on
    trees: list[Any] = field(default_factory=list)  # each file's contents
    models: list[Model] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    metadata_paths: list[KeyPath] = field(default_factory=list)
    left_out: dict[KeyPath, str] = field(default_factory=dict)  # shards that cannot be merged, and why
    other_parts: list[Path] = field(default_factory=list)  # of a model-parallel model, which were not read
    made_plain: MadePlain = field(default_factory=MadePlain)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    entry_notes: list[str] = field(default_factory=list)  # on what lies beside the models

    @property
    def labels(self) -> list[str]:
        return [str(file) for file in self.files]

    @property
    def model_paths(self) -> list[KeyPath]:
        return [model.path for model in self.models]

    @property
    def optimizer_paths(self) -> list[KeyPath]:
        return [optimizer.path for optimizer in self.optimizers]

    @property
    def main_models(self) -> list[Model]:
        """Not the criterion or the like, which also has a state dict."""
        return [model for model in self.models if model.was_wrapped] or self.models

    @property
    def largest_model(self) -> Model:
        return max(self.main_models, key=lambda model: count_elements(model.saved))

    def at(self, path: KeyPath) -> list[Any]:
        """What each rank has at `path`."""
        return [get(tree, path) for tree in self.trees]

    def user_entries(self, rank: int = 0) -> dict[str, Any]:
        """What a rank saved besides models, optimizers and metadata."""
        known = [*self.model_paths, *self.optimizer_paths, *self.metadata_paths, *self.left_out]
        return {str(key): value for key, value in children(without(self.trees[rank], known)).items()}

    def note_groups(self, optimizer: Optimizer, param_order: Sequence[str] | None) -> None:
        if len(optimizer.groups) > 1 and param_order is None:
            self.entry_notes.append(
                f"the groups of {show(optimizer.path)!r} were matched to parameters by size and order. If you listed "
                "parameters of one size in an order of your own, pass --param-order"
            )

    def note_entries(self, entries: Sequence[Mapping[str, Any]], owner: str) -> None:
        """Say what becomes of the user's own entries. `entries` has those of each `owner`: "rank" or "part"."""
        first, *others = entries or [{}]
        differing = []
        for key, value in first.items():
            if key not in RANK_KEYS and not all(same_value(value, other.get(key, value)) for other in others):
                differing.append(key)
        if differing:
            self.entry_notes.append(
                f"these entries differ between {owner}s, and {owner} 0's are kept: {some(differing)}"
            )

        extra = []
        for other in others:
            for key in other:
                if key not in first and key not in extra:
                    extra.append(key)
        if extra:
            self.entry_notes.append(f"these entries are left out, since {owner} 0 lacks them: {some(extra)}")

        if self.made_plain.origins:
            self.entry_notes.append(
                f"objects of {some(sorted(self.made_plain.origins))} are kept as plain data, since making them would "
                "run code. --trust-pickle keeps them as they are"
            )
