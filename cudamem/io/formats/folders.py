"""Choosing the files of a checkpoint from a folder, by Hugging Face's rules for their names.

A folder can hold several checkpoints: variants, an adapter, or the remains of an earlier save.
Where the names do not settle which is meant, it is refused.
"""

import errno
import os
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from cudamem.io.paths import natural

_MAIN = ("model", "diffusion_pytorch_model")
_PICKLED = re.compile(r"(diffusion_)?pytorch_model\.bin(\.index\.json)?")
_INDEX = re.compile(r"(.*)\.safetensors\.index(.*)\.json", re.IGNORECASE)
_VARIANT = re.compile(r"\.((?:fp|bf|int|nf|float|bfloat)[0-9]+\w*?|(?:non?[-_])?ema)(?=[-.]|$)")
_N_OF_M = re.compile(r"([0-9]+)[-_. ]*of[-_. ]*([0-9]+)")
_N_ALONE = re.compile(r"(.*(?:model|shard|part|consolidated))[-_. ]*([0-9]+)")


class _Name(NamedTuple):
    """A file's name, taken apart: "model.fp16-00001-of-00003.safetensors"."""

    text: str
    stem: str
    variant: str
    number: int | None = None
    total: int | None = None

    @property
    def rank(self) -> int:
        """0 for what transformers or diffusers load by default; 2 for what they never would."""
        if self.stem.startswith(("adapter_model", "consolidated")):
            return 2
        return 0 if self.stem in _MAIN and not self.variant else 1

    def yields_to(self, other: "_Name") -> bool:
        """Return whether this is another form of the weights in `other`."""
        if self.stem.startswith("consolidated") and other.stem in _MAIN:
            return True
        return self.stem == other.stem and bool(self.variant) and not other.variant


def _parse(text: str) -> _Name:
    index = _INDEX.fullmatch(text)
    stem = (index[1] if index else text).lower().replace(".safetensors", "")
    variant = index[2].lower().strip(".") if index else ""
    number = total = None
    if match := _N_OF_M.search(stem):
        number, total = int(match[1]), int(match[2])
        stem = stem[: match.start()].rstrip("-_. ") + stem[match.end() :]
    if match := _VARIANT.search(stem):
        stem, variant = stem.replace(match[0], "", 1), match[1]
    if number is None and (match := _N_ALONE.fullmatch(stem)):
        stem, number = match[1], int(match[2])
    return _Name(text, stem, variant, number, total)


def choose(folder: str, shards_of: Callable[[str], Collection[str]]) -> str | list[str]:
    """Return the name of the folder's index, or else the names of the files to read.

    `shards_of` gives the names of the files that an index lists.
    """
    listing = sorted((name for name in os.listdir(folder) if name[0] != "."), key=natural)
    files = [_parse(name) for name in listing if name.lower().endswith(".safetensors")]
    indexes = [_parse(name) for name in listing if _INDEX.fullmatch(name)]
    if len(indexes) > 1:
        names = ", ".join(index.text for index in indexes)
        raise ValueError(f"{folder}: it has several indexes ({names}); name one")
    pickled = list(filter(_PICKLED.fullmatch, listing))
    if not files and not indexes:
        return _choose_pickled(folder, pickled, shards_of)
    if pickled and all(name.variant or name.rank == 2 for name in indexes + files):
        raise _ambiguous(folder, pickled[0], (indexes + files)[0].text)
    for index in indexes:
        listed = shards_of(index.text)
        rival = _rival(index, listed, files)
        if rival is None:
            return index.text
        present = {name for name in listed if os.path.lexists(os.path.join(folder, name))}
        stale = not present and rival.number is None
        if not (stale or index.yields_to(rival)):
            raise _ambiguous(folder, index.text, f"{rival.text}, which the index does not list")
        files = [name for name in files if name.text not in listed]
    kinds = {(name.stem, name.variant): name for name in files}.values()
    files = [name for name in files if not any(map(name.yields_to, kinds))]
    _require_one_checkpoint(folder, files)
    return [name.text for name in files]


def _choose_pickled(
    folder: str, names: list[str], shards_of: Callable[[str], Collection[str]]
) -> str | list[str]:
    """Like `choose`, among the files of torch.save and their indexes."""
    if not names:
        cause = "no .safetensors file, pytorch_model.bin or index in folder"
        raise FileNotFoundError(errno.ENOENT, cause, folder)
    if len(names) > 1:
        raise _ambiguous(folder, *names[:2])
    if not names[0].endswith(".json"):
        return names
    shards_of(names[0])
    return names[0]


def _ambiguous(folder: str, first: str, second: str) -> ValueError:
    return ValueError(
        f"{folder}: it has both {first} and {second}; name the file or index to load, "
        "or move the other away"
    )


def _rival(index: _Name, listed: Collection[str], files: list[_Name]) -> _Name | None:
    """Return a file that the index leaves out, though it may be the model or a shard of it."""

    def pattern(name: str) -> str:
        return re.sub("[0-9]+", "0", name.lower())

    patterns = set(map(pattern, listed))
    for name in sorted(files, key=lambda name: name.rank):
        if name.text in listed or name.yields_to(index):
            continue
        shard = (name.total is not None and name.rank < 2) or pattern(name.text) in patterns
        if shard or name.stem in (index.stem, *_MAIN):
            return name
    return None


def _require_one_checkpoint(folder: str, files: list[_Name]) -> None:
    first: dict[str, _Name] = {}
    series: dict[str, list[_Name]] = {}
    for name in files:
        other = first.setdefault(name.stem, name)
        if (name.variant, name.total) != (other.variant, other.total):
            raise _ambiguous(folder, other.text, name.text)
        if name.number is not None:
            series.setdefault(name.stem, []).append(name)
    best, worst = (pick(files, key=lambda name: name.rank) for pick in (min, max))
    if worst.rank == 2 and best.stem != worst.stem:
        raise _ambiguous(folder, best.text, worst.text)
    for shards in series.values():
        _require_all_numbers(folder, shards)


def _require_all_numbers(folder: str, shards: list[_Name]) -> None:
    """Raise if a series has a gap, as after a broken download, or has a number twice."""
    numbers: dict[int, str] = {}
    for shard in shards:
        if (other := numbers.setdefault(shard.number or 0, shard.text)) != shard.text:
            raise _ambiguous(folder, other, shard.text)
    low, high, total = min(numbers), max(numbers), shards[0].total
    unbroken = high - low + 1 == len(numbers)
    if total is None:
        whole = unbroken or low > 1  # the number may be a training step
    else:  # some count from 0, and some of those give the last number as the total
        whole = unbroken and (low, high) in ((1, total), (0, total - 1), (0, total))
    if not whole:
        files = re.sub(r"[0-9]+(?=[-_. ]*of|[^0-9]*$)", "*", shards[0].text, count=1, flags=re.I)
        raise ValueError(
            f"{folder}: it has only {len(numbers)} of the files {files}, numbered "
            f"{', '.join(map(str, sorted(numbers)))}; fetch those that are missing"
        )
