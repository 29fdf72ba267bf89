"""A bracketed list whose items can be removed, replaced and added, keeping its layout and comments."""

import dataclasses
import re


@dataclasses.dataclass
class Item:
    key: str  # A keyword or a dict's key; "*" or "**" for what is unpacked; empty for a positional item.
    code: str
    value: str
    after: str = ""  # The comma, comments and white space up to the next item or the bracket.


@dataclasses.dataclass
class Items:
    head: str  # Up to and including the opening bracket.
    opening: str
    items: list[Item]
    tail: str

    def __str__(self) -> str:
        opening = self.opening if self.items or "#" in self.opening else ""
        return self.head + opening + "".join(item.code + item.after for item in self.items) + self.tail

    @property
    def arguments(self) -> str:
        return str(self)[len(self.head) : -len(self.tail)]

    def find(self, key: str, position: int | None = None) -> Item | None:
        if position is not None and position < len(self.items) and not self.items[position].key:
            return self.items[position]
        return next((item for item in self.items if item.key == key), None)

    def _index(self, item: Item) -> int:
        return next(index for index, each in enumerate(self.items) if each is item)

    def remove(self, item: Item) -> None:
        index = self._index(item)
        before = self.items[index - 1].after if index else self.opening
        rest = _without_comma(item.after).lstrip(" \t")
        is_last = index == len(self.items) - 1
        if "\n" not in before:
            joined = item.after if index else before + rest
        elif rest.startswith("\n"):
            joined = before.rstrip(" \t") + rest[1:]
        elif is_last and not rest and "#" not in before:
            joined = ""
        else:
            joined = before + rest
        if index:
            self.items[index - 1].after = joined
        else:
            self.opening = joined
        del self.items[index]

    def insert(self, index: int, key: str, code: str) -> None:
        gaps = [self.opening, *(item.after for item in self.items[:-1])]
        gap = "\n" + gaps[-1].rpartition("\n")[2] if self.items and all("\n" in each for each in gaps) else " "
        if index < len(self.items) or not self.items:
            self.items.insert(index, Item(key, code, code, f",{gap}" if self.items else ""))
            return
        last = self.items[-1]
        if "#" in last.after:
            line_end, newline, closing = _without_comma(last.after).rpartition("\n")
            gap = gap if "\n" in gap else newline + closing
            last.after, after = f",{line_end}{gap}", f",{newline}{closing}"
        else:
            last.after, after = f",{gap}", last.after
        self.items.append(Item(key, code, code, after))

    def append(self, key: str, code: str) -> None:
        """Keywords go ahead of `**options`."""
        index = len(self.items)
        while index and self.items[index - 1].key == "**" and key != "**":
            index -= 1
        self.insert(index, key, code)


def _without_comma(after: str) -> str:
    """It may stand on a later line, after comments that have commas of their own."""
    return re.sub(r"^((?:[\s\\]|#.*\n)*),", r"\1", after)
