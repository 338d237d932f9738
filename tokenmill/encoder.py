"""The engine by itself, in the caller's process."""

import logging
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from tokenmill.tasks.common.arrays import cell_sizes, split_by_weight
from tokenmill.tasks.common.errors import InputError, RecordFault
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.encode import encoder
from tokenmill.tasks.encode.load import TOKENIZER_FILE, get_tokenizer_name, save_tokenizer_object
from tokenmill.tasks.pipeline.tokenizer import prepare_tokenizer
from tokenmill.tasks.render.text import renderer
from tokenmill.tasks.shape.rows import add_special_tokens
from tokenmill.tasks.sources.cells import as_text

SLICE_BYTES = 8 * MiB
TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.null())

log = logging.getLogger("tokenmill")


class Encoder:
    """Texts to ids, with the reference's result. It can be pickled, and threads that share one take turns.

    Args:
        tokenizer: A Hub name, a folder, a `tokenizer.json`, or a tokenizer of transformers or tokenizers.
        special_tokens: Whether `encode` puts the tokenizer's special tokens around each text, unless it is told.
        split_special_tokens: Encode text that spells a special token as plain text.
        engine: "compiled" refuses a tokenizer that "auto" would leave to the reference.

    Example:
        >>> encoder = tokenmill.Encoder("openai-community/gpt2")
        >>> encoder.encode(["Hello world"]).to_pylist()
        [[15496, 995]]
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        special_tokens: bool = True,
        split_special_tokens: bool = False,
        engine: Literal["auto", "compiled", "reference"] = "auto",
    ) -> None:
        settings = Settings.parse({"split_special_tokens": split_special_tokens, "engine": engine})
        with tempfile.TemporaryDirectory(prefix="tokenmill-") as path:
            if (name := get_tokenizer_name(tokenizer)) is None:
                save_tokenizer_object(tokenizer, Path(path))
            facts = prepare_tokenizer(name, Path(path), settings, renderer("text", settings), log.warning)
            self.__setstate__((Path(path, TOKENIZER_FILE).read_bytes(), facts, special_tokens))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._saved, self._facts, self._special_tokens

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._saved, self._facts, self._special_tokens = state
        self._encoder = encoder.TextEncoder(self._saved, self._facts.engine, split_special=self._facts.split_special)
        self._lock = threading.Lock()

    @property
    def engine(self) -> str:
        """The engine that it runs on: "compiled" or "reference"."""
        return str(self._facts.engine)

    @property
    def engine_reason(self) -> str | None:
        """Why it runs on the reference engine, if that was not asked for, and else None."""
        reason: str | None = self._facts.engine_reason
        return reason

    def encode(
        self, texts: pa.Array | pa.ChunkedArray | Iterable[str | None], *, special_tokens: bool | None = None
    ) -> pa.ListArray:
        """A list of ids for each text, as `uint16`, or `uint32` if the vocabulary needs it. Null is the empty text.

        Example:
            >>> encoder = tokenmill.Encoder("openai-community/gpt2")
            >>> encoder.encode(["Hello world", None]).to_pylist()
            [[15496, 995], []]
        """
        facts, wraps = self._facts, self._special_tokens if special_tokens is None else special_tokens
        template = tuple(slot for slot in facts.template if wraps or slot.sequence is not None)
        parts, done, ids = [], 0, 0
        for part in _slices(_as_arrow(texts)):
            _check_unicode(part, done)
            with self._lock:
                tokens, refused = self._encoder.encode(part, facts.dtype)
            if refused:
                raise refused[min(refused)].as_error(f"Text {done + min(refused)}")
            done, ids = done + len(part), ids + len(tokens.ids) + len(part) * (len(template) - 1)
            if ids >= 2**31:
                raise InputError("The texts give more ids than an Arrow list array holds.", "Encode fewer at a time.")
            parts.append(add_special_tokens(tokens, template))
        if not parts:
            return pa.array([], pa.list_(pa.type_for_alias(facts.dtype)))
        return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)


def _as_arrow(texts: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(texts, pa.Array | pa.ChunkedArray):
        return texts
    if isinstance(texts, str | bytes | Mapping) or hasattr(texts, "columns") or not isinstance(texts, Iterable):
        raise InputError(
            f"encode takes one column of texts, and got a {type(texts).__name__}.", "Pass a list or an array."
        )
    texts = list(texts)
    try:
        return pa.array(texts, pa.string(), from_pandas=True)
    except (pa.ArrowException, UnicodeError):
        for number, text in enumerate(texts):
            try:
                pa.array([text], pa.string(), from_pandas=True)
            except (pa.ArrowException, UnicodeError):
                raise InputError(
                    f"Text {number} is {text!r:.60}, where a string of valid Unicode belongs.", "Fix it."
                ) from None
        raise


def _slices(texts: pa.Array | pa.ChunkedArray) -> Iterator[pa.StringArray]:
    if (texts.type.value_type if pa.types.is_dictionary(texts.type) else texts.type) not in TEXT_TYPES:
        raise InputError(f"encode takes strings, and got an array of {texts.type}.", "Cast it first.")
    for chunk in texts.chunks if isinstance(texts, pa.ChunkedArray) else [texts]:
        for start, end in split_by_weight(cell_sizes(chunk), SLICE_BYTES):
            yield chunk[start:end].cast(pa.string()).fill_null("")


def _check_unicode(texts: pa.StringArray, first: int) -> None:
    """Parquet lets any bytes pass for a string, and the kernels trust what they read."""
    faults: dict[int, RecordFault] = {}
    as_text("text", texts, faults)
    if faults:
        raise InputError(f"Text {first + min(faults)} is not valid UTF-8.", "Fix it.")
