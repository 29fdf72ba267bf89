"""What the files do not say about their model: how its tensors were cut, and how it was wrapped."""

from dataclasses import dataclass, field

from fs_compat._shards.metadata import Layout

PASS_MODEL = "Pass --model package.module:factory, which builds the model so that its layers can tell"


@dataclass(frozen=True)
class Cut:
    """How a tensor is divided among the model-parallel parts."""

    dim: int
    blocks: tuple[int, ...]  # lengths along `dim` in the whole tensor; each is divided alone, as with `stride`
    heads: tuple[int, ...] = ()  # counts that the number of parts must divide too
    doubt: str = ""  # why it cannot be cut anew, and what to do

    @property
    def length(self) -> int:
        return sum(self.blocks)


@dataclass
class Blueprint:
    source: str = ""  # for messages
    advice: str = PASS_MODEL  # for a tensor that it does not know
    cuts: dict[str, Cut] = field(default_factory=dict)
    uncut: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the shapes of what every part holds whole
    parameters: list[str] = field(default_factory=list)  # the names that an optimizer may have been given
    layout: Layout | None = None  # of the FSDP units, with the shapes of the whole model
    records: dict[str, dict[str, int]] = field(default_factory=dict)  # to keep among the module versions
    notes: list[str] = field(default_factory=list)  # on cutting anew
