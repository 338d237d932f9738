"""From texts to weighted words, on either engine, a bounded group at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import orjson
from tokenizers import Tokenizer, trainers

from tokenmill.tasks.common.arrays import Bytes, Ints, lengths_to_offsets, split_by_weight, string_buffers
from tokenmill.tasks.common.errors import tokenizer_errors
from tokenmill.tasks.common.units import KiB, MiB
from tokenmill.tasks.encode.compiled.recipe import StagePlan, plan_word_stages
from tokenmill.tasks.encode.compiled.spans import END, TOKEN, Spans, spans_from_bytes, spans_from_texts
from tokenmill.tasks.encode.compiled.stages import TextToWordStages
from tokenmill.tasks.encode.config import TokenizerJson, byte_level_to_bytes
from tokenmill.tasks.encode.cutter import TextCutter
from tokenmill.tasks.encode.encoder import (
    GROUP_BYTES,
    SPOT_CHECK_EVERY_BYTES,
    TEXT_OVERHEAD_BYTES,
    choose_spot_check_sample,
    engine_mismatch_error,
)
from tokenmill.tasks.vocab.compiled.word_counts import WordCounts
from tokenmill.tasks.vocab.trainer_config import added_words, words_are_bytes
from tokenmill.tasks.vocab.word_files import LONGEST_WORD_BYTES

LONGEST_STRETCH_BYTES = 448 * KiB  # with no safe cut: what the reference can split within a task's working memory
TABLE_PIECES, TABLE_PIECE_BYTES = 340_000, 8 * MiB  # with 8 MiB of slots and 4 of offsets and counts


class WeightedWords(NamedTuple):
    """The words of some texts, with each text's weight."""

    spans: Spans
    weights: Ints  # one for the words up to each END


class WordSplitter:
    """Splits texts into words, as a tokenizer's normalizer and pre-tokenizer do.

    Where several steps split, the **pieces** that the first one gives are counted, and the others see each only once.
    So some words come late, and the last ones from `flush`.

    Not for sharing between threads. `cut_words` sums the weights of the words that it has had to cut.
    """

    def __init__(self, splitting: TokenizerJson, engine: str) -> None:
        self._reference = Tokenizer.from_buffer(orjson.dumps(splitting))
        self._as_bytes, self._cutter = words_are_bytes(splitting), TextCutter(splitting, self._reference)
        self._stages = self._later_stages = None
        if engine == "compiled":
            first, later = _divide_after_first_split(plan_word_stages(splitting))
            self._stages = TextToWordStages(splitting, first)
            self._later_stages = TextToWordStages({**splitting, "added_tokens": []}, later) if later.splitting else None
        self._pieces: WordCounts | None = None
        added = added_words(splitting) or {}
        self._added = spans_from_bytes(
            [added.get(number, "").encode() for number in range(len(splitting["added_tokens"]))]
        )
        self._unchecked_bytes = SPOT_CHECK_EVERY_BYTES
        self.cut_words = 0

    def split_words(self, data: Bytes, offsets: Ints, weights: Ints) -> Iterator[WeightedWords]:
        """Split texts into words, a bounded group at a time. `weights` has one weight for each text."""
        self._unchecked_bytes += len(data)
        if self._stages and len(data) and self._unchecked_bytes >= SPOT_CHECK_EVERY_BYTES:
            self._unchecked_bytes = 0
            self._spot_check(choose_spot_check_sample(data))
        for group in self._group_texts(data, offsets, weights):
            if self._later_stages:
                yield from self._count_pieces(*group)
            else:
                yield self._cut_long_words((self._split_compiled if self._stages else self._split_by_reference)(*group))

    def reset(self) -> None:
        """Forget the earlier texts, whose task may have failed."""
        self._pieces, self.cut_words = None, 0

    def flush(self) -> Iterator[WeightedWords]:
        """Split the pieces that have been counted so far."""
        if self._pieces and self._later_stages:
            batch, self._pieces = self._pieces.as_batch(), None
            (data, offsets), counts = string_buffers(batch["word"]), batch["count"].to_numpy()
            for start, end in split_by_weight(np.diff(offsets) + TEXT_OVERHEAD_BYTES, GROUP_BYTES["reference"]):
                words = self._later_stages.words(
                    data[offsets[start] : offsets[end]], offsets[start : end + 1] - offsets[start]
                )
                yield self._cut_long_words(WeightedWords(words, counts[start:end]))

    def _count_pieces(self, data: Bytes, offsets: Ints, weights: Ints) -> Iterator[WeightedWords]:
        assert self._stages
        pieces = self._stages.words(data, offsets)
        if self._pieces and not self._pieces.has_room(pieces):
            yield from self.flush()
        self._pieces = self._pieces or WordCounts.with_room_for(pieces, TABLE_PIECES, TABLE_PIECE_BYTES)
        self._pieces.add(pieces, weights)
        if (pieces.starts == TOKEN).any():  # no step splits an added token
            is_mark = pieces.starts < 0
            yield self._spell_added_tokens(Spans(pieces.text, pieces.starts[is_mark], pieces.ends[is_mark]), weights)

    def _group_texts(self, data: Bytes, offsets: Ints, weights: Ints) -> Iterator[tuple[Bytes, Ints, Ints]]:
        sizes = np.diff(offsets)
        for start, end in split_by_weight(sizes + TEXT_OVERHEAD_BYTES, GROUP_BYTES["reference"]):
            group = data[offsets[start] : offsets[end]]
            if len(group) <= GROUP_BYTES["reference"]:
                yield group, offsets[start : end + 1] - offsets[start], weights[start:end]
            else:
                yield from self._cut_long_text(group, int(weights[start]))

    def _cut_long_text(self, text: Bytes, weight: int) -> Iterator[tuple[Bytes, Ints, Ints]]:
        cuts = [(0, 0), *self._cutter.find_cuts(text.data, longest=len(text)), (len(text), len(text))]
        for (lead, cut), (_, end) in pairwise(cuts):
            forced = _char_starts(text, lead, end, LONGEST_STRETCH_BYTES)
            self.cut_words += weight * (len(forced) - 2)
            # The leading character has been counted with the last piece, so its words are taken off again.
            both = np.concatenate([text[lead:cut], text[lead : forced[1]]])
            yield both, np.array([0, cut - lead, len(both)]), np.array([-weight, weight])
            for start, stop in pairwise(forced[1:]):
                yield text[start:stop], np.array([0, stop - start]), np.array([weight])

    def _split_compiled(self, data: Bytes, offsets: Ints, weights: Ints) -> WeightedWords:
        assert self._stages
        words = self._stages.words(data, offsets)
        return self._spell_added_tokens(self._later_stages.apply(words) if self._later_stages else words, weights)

    def _spell_added_tokens(self, words: Spans, weights: Ints) -> WeightedWords:
        text, starts, ends, _ = words
        if len(self._added.starts) and len(tokens := np.flatnonzero(starts == TOKEN)):
            ids = ends[tokens]
            starts[tokens], ends[tokens] = len(text) + self._added.starts[ids], len(text) + self._added.ends[ids]
            text = np.concatenate([text, self._added.text])
        return WeightedWords(Spans(text, starts, ends), weights)

    def _split_by_reference(self, data: Bytes, offsets: Ints, weights: Ints) -> WeightedWords:
        """Split with a stock trainer, which keeps the words of its texts and their counts."""
        buffer, texts = data.tobytes(), dict[int, list[str]]()
        for (start, end), weight in zip(pairwise(offsets.tolist()), weights.tolist(), strict=True):
            texts.setdefault(weight, []).append(buffer[start:end].decode())
        words, counts = list[bytes](), list[int]()
        for weight, alike in texts.items():
            trainer = trainers.WordLevelTrainer(vocab_size=0, show_progress=False)
            with tokenizer_errors(
                "The tokenizer cannot split this corpus: {}.", "Check its normalizer and pre-tokenizer."
            ):
                self._reference.train_from_iterator(alike, trainer)
            found = orjson.loads(trainer.__getstate__())["WordLevelTrainer"]["words"]
            words += map(byte_level_to_bytes if self._as_bytes else str.encode, found)
            counts += (count * weight for count in found.values())
        spans = spans_from_texts(
            np.frombuffer(b"".join(words), np.uint8), lengths_to_offsets([len(word) for word in words])
        )
        return WeightedWords(spans, np.array(counts, np.int64))

    def _cut_long_words(self, words: WeightedWords) -> WeightedWords:
        text, starts, ends, _ = words.spans
        if not len(long := np.flatnonzero(ends - starts > LONGEST_WORD_BYTES)):
            return words
        self.cut_words += int(words.weights[np.cumsum(starts == END)[long]].sum())
        cuts = [_char_starts(text, starts[word], ends[word], LONGEST_WORD_BYTES)[1:-1] for word in long]
        places, inner = np.repeat(long, [len(part) for part in cuts]), np.concatenate(cuts)
        return WeightedWords(
            Spans(text, np.insert(starts, places + 1, inner), np.insert(ends, places, inner)), words.weights
        )

    def _spot_check(self, sample: Bytes) -> None:
        bounds, one = np.array([0, len(sample)]), np.ones(1, np.int64)
        if _sorted_words(self._split_compiled(sample, bounds, one)) != _sorted_words(
            self._split_by_reference(sample, bounds, one)
        ):
            raise engine_mismatch_error(sample)


def _divide_after_first_split(plan: StagePlan) -> tuple[StagePlan, StagePlan]:
    """The stages up to the first that splits, and the others. Unless one of those splits too, all come first."""
    splits = [number for number, step in enumerate(plan.splitting, 1) if step.stage.startswith("split")]
    count = splits[0] if len(splits) > 1 else len(plan.splitting)
    return plan._replace(splitting=plan.splitting[:count]), StagePlan((), plan.splitting[count:])


def _char_starts(text: Bytes, start: int, end: int, step: int) -> list[int]:
    """`start`, `end`, and between them the start of a character at most every `step` bytes."""
    places = [int(start)]
    while (at := places[-1] + step) < end:
        while text[at] & 0xC0 == 0x80:
            at -= 1
        places.append(at)
    return [*places, int(end)]


def _sorted_words(words: WeightedWords) -> list[bytes]:
    text, starts, ends, _ = words.spans
    weights = words.weights[np.cumsum(starts == END)[starts != END]].tolist()
    found = [text[start:end].tobytes() for start, end in zip(starts.tolist(), ends.tolist(), strict=True) if start >= 0]
    return sorted(word for word, weight in zip(found, weights, strict=True) for _ in range(weight))
