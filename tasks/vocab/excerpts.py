"""A small, even sample of the text, kept with its counts. The trained tokenizer is measured on it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from tokenmill.tasks.common.arrays import Bytes, Ints
from tokenmill.tasks.dataset.parts import Part, parts_with_suffix, read_json_part
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.io.folder import Folder

T = TypeVar("T")

MOST_EXCERPTS, EXCERPT_BYTES = 256, 512
SAMPLED_PARTITIONS = 16  # of each input
SAMPLED_EXCERPTS, LEAST_EXCERPTS = 2000, 16  # for all inputs together, and for each


class TextSample:
    """Excerpts at even steps through the bytes of a text, so that their mean tokens per byte is that of the whole."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.size, self._step = 0, 1

    def add_texts(self, data: Bytes, offsets: Ints) -> None:
        """Take excerpts from more texts, and thin out the earlier ones if there would be too many."""
        while self.size + len(data) > MOST_EXCERPTS * self._step:
            self.texts, self._step = self.texts[::2], 2 * self._step
        for at in range(-self.size % self._step, len(data), self._step):
            text = int(np.searchsorted(offsets, at, "right"))
            self.texts.append(_excerpt_around(data[offsets[text - 1] : offsets[text]], at - int(offsets[text - 1])))
        self.size += len(data)


def _excerpt_around(text: Bytes, at: int) -> str:
    """Cut an excerpt around a byte, before spaces if it has any, since half a word costs more tokens than the whole."""
    start = max(min(at - EXCERPT_BYTES // 2, len(text) - EXCERPT_BYTES), 0)
    excerpt = text[start : start + EXCERPT_BYTES].tobytes()
    first = max(excerpt.find(b" ", 0, 64), 0) if start else 0
    last = excerpt.rfind(b" ", -64) if start + EXCERPT_BYTES < len(text) else -1
    return excerpt[first : last if last > 0 else None].decode(errors="ignore")


def read_excerpts(folder: Folder, counted: Sequence[Receipt], inputs: Mapping[str, str]) -> dict[str, list[str]]:
    """Read excerpts from across each input. `inputs` says which input each file was found in."""
    parts = _sampled_parts(counted, inputs)
    samples, share = {}, max(SAMPLED_EXCERPTS // max(len(parts), 1), LEAST_EXCERPTS)
    for name in dict.fromkeys(inputs.values()):
        saved = (read_json_part(folder, part) for part in parts.get(name, ()))
        # A part has the paths that its files had when they were counted.
        seen = [entry for entries in saved for path, entry in entries.items() if inputs.get(path, name) == name]
        size = sum(entry["bytes"] for entry in seen) or 1
        wanted = min(share, MOST_EXCERPTS * len(seen))
        samples[name] = [
            text
            for entry in seen
            for text in _pick_evenly(entry["texts"], -(-wanted * entry["bytes"] // size), repeat=True)
        ]
    return samples


def _sampled_parts(counted: Sequence[Receipt], inputs: Mapping[str, str]) -> dict[str, list[Part]]:
    """For each input, the excerpts' parts of a few partitions at even steps through it."""

    def input_names(receipt: Receipt) -> set[str]:
        return {inputs[path] for path in receipt["inputs"]}

    totals = Counter(name for receipt in counted for name in input_names(receipt))
    chosen = {name: _pick_evenly(range(total), SAMPLED_PARTITIONS) for name, total in totals.items()}
    seen, parts = Counter[str](), defaultdict[str, list[Part]](list)
    for receipt in counted:
        for name in input_names(receipt):
            if seen[name] in chosen[name]:
                parts[name] += parts_with_suffix(receipt["parts"], ".json")
            seen[name] += 1
    return parts


def _pick_evenly(items: Sequence[T], count: int, *, repeat: bool = False) -> list[T]:
    count = count if repeat and items else min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]
