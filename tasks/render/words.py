"""`--words`: each record is a list of words, encoded as `is_split_into_words=True` does, which is each by itself."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.common.arrays import Tokens, TokenValues, lengths_to_offsets
from tokenmill.tasks.common.errors import RecordFault
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.encode.batch import BatchEncoder
from tokenmill.tasks.encode.protocol import WORDS
from tokenmill.tasks.render.nested import as_text_lists
from tokenmill.tasks.render.protocol import Renderer, render_unchanged
from tokenmill.tasks.shape.columns import IGNORED_LABEL, LABELS, Objective


def renderer(column: str, settings: Settings) -> Renderer:
    """The renderer for `--words`. The reader has checked that there is one label for each word, if there are any."""
    objective = Objective.WORD_LABELS if settings.tuning.word_labels else None
    return Renderer({column: as_text_lists}, render_unchanged, encode=_encode_word_lists, objective=objective)


def _encode_word_lists(arrays: Sequence[pa.Array], encoder: BatchEncoder) -> list[TokenValues]:
    words, *labels = arrays
    counts = pc.list_value_length(words).to_numpy()
    first_words = lengths_to_offsets(counts)
    texts, rows = words.flatten(), np.repeat(np.arange(len(counts)), counts)
    tokens, values = encoder.encode(texts, rows=rows)
    numbers = np.arange(first_words[-1]) - np.repeat(first_words[:-1], counts)
    values = {**values, WORDS: np.repeat(numbers.astype(np.int32), tokens.lengths)}
    if labels:
        has_tokens, classes = tokens.lengths > 0, labels[0].flatten().to_numpy()
        values[LABELS.kind] = np.full(len(tokens.ids), IGNORED_LABEL, np.int32)
        values[LABELS.kind][tokens.offsets[:-1][has_tokens]] = classes[has_tokens]
        # An unknown token in its place would train on ids that the tokenizer never gives for these words.
        for word in np.flatnonzero(~has_tokens & (classes != IGNORED_LABEL)).tolist():
            cause = f"word {numbers[word] + 1}, {texts[word].as_py()!a:.40}, gives no token to put its label on"
            encoder.refused.setdefault(int(rows[word]), RecordFault(cause, "Remove that word and its label"))
    return [TokenValues(Tokens(tokens.ids, tokens.offsets[first_words]), values)]
