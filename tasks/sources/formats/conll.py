"""CoNLL-2003, CoNLL-U and their kin. A line is a word, a record is a sentence, and each column is a list of texts.

The `conllu` library does not serve: it takes the word # for a comment, and refuses cells with one space between them.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.errors import InputError, RecordFault
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.common.units import MiB, plural
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.cells import NOT_UNICODE
from tokenmill.tasks.sources.formats.chunks import PEEK_BYTES, locate, read_chunks, read_piece_chunks
from tokenmill.tasks.sources.formats.frames import RecordFrame, read_frames, split_by_seeking
from tokenmill.tasks.sources.formats.text import ParagraphEndScanner
from tokenmill.tasks.sources.partition import Piece, RawBatch
from tokenmill.tasks.sources.protocol import FileHead
from tokenmill.tasks.sources.request import ReadRequest

__all__ = ["head", "locate", "read", "split"]

COST = 40  # a short cell is a Python string of its own
LONGEST_SENTENCE_BYTES = 1 * MiB
TOO_LONG = RecordFault("no blank line ends the sentence within 1 MiB", "Put a blank line after each sentence")
SUSPECT_WORDS = 1000  # in one sentence
TEXT, SENTENCE_ID = "text", "idx"
METADATA = re.compile(r"# *(text|sent_id) *= ?(.*)")
UNDECODED = re.compile("[\udc80-\udcff]")

TOKENS, NER_TAGS = "tokens", "ner_tags"
CONLL_U = ("id", TOKENS, "lemmas", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# CoNLL-2003, and the shorter forms that keep its first and last column.
USUAL_NAMES = {
    1: (TOKENS,),
    2: (TOKENS, NER_TAGS),
    3: (TOKENS, "pos_tags", NER_TAGS),
    4: (TOKENS, "pos_tags", "chunk_tags", NER_TAGS),
}
DOCUMENT_START = "-DOCSTART-"
DECLARED_COLUMNS = re.compile(r"\s*# *global\.columns *=(.*)")  # CoNLL-U Plus
HEADER = re.compile(r"(word|token|form)s?[ \t](.*[ \t])?(ner_|ne-)?(tags?|labels?|ner|pos)", re.IGNORECASE)
IOB_TAG = re.compile(r"O|[BIESLUM][-_]\S+|[BI]")
NO_WORD_ID = re.compile(r"\d+[-.]\d+")  # a multiword range or an empty node
KEY_AND_VALUE = re.compile(r"# *\w[\w. ]* = ")
ALIGNED = re.compile(r"\S  +\S")
SPACES = re.compile("[ \t]+")  # and no others: a word may hold a no-break space


@dataclass(frozen=True)
class ConllLayout:
    """How the lines of a file are cut into cells, and what those are called."""

    names: tuple[str, ...]
    has_tabs: bool
    is_numbered: bool = False  # each line starts with its word's number, so one that starts with # is a comment
    last_cells: frozenset[str] = frozenset()  # of the first lines
    header: str | None = None  # a first line that names the columns
    longest_sentence: int = 0  # of the first ones, in words

    def split(self, line: str) -> list[str]:
        """The cells of a line. There are as many as `names`, unless the line is faulty."""
        cells = line.split("\t" if self.has_tabs else " ")
        if len(cells) == len(self.names) and "" not in cells and (" " if self.has_tabs else "\t") not in line:
            return cells
        filled = _cells_of(line, has_tabs=self.has_tabs)
        if not self.has_tabs:
            return filled
        cells = [cell.strip(" ") or cell for cell in cells]
        if self.names == CONLL_U:  # semantic roles may follow
            return cells[: len(CONLL_U)]
        return cells if len(filled) < len(cells) == len(self.names) else filled

    def is_comment(self, line: str, *, starts_sentence: bool) -> bool:
        """Whether a line that starts with # is a comment. Tweets and prices have words that start so too."""
        cells = self.split(line)
        if self.is_numbered or KEY_AND_VALUE.match(line):
            return True
        if len(cells) != len(self.names):
            return starts_sentence or line.startswith("# ")
        is_label = cells[-1] in self.last_cells or IOB_TAG.fullmatch(cells[-1]) or not re.search("[a-z0-9]", cells[-1])
        return starts_sentence and line.startswith("# ") and not is_label


def find_layout(file: File, request: ReadRequest) -> ConllLayout | None:
    """The layout that the file's first words show. None for a file with no words."""
    declared: tuple[str, ...] = ()
    for number, chunk in enumerate(read_chunks(file, request, size=PEEK_BYTES)):
        text = chunk.data.decode(errors="replace")
        if not number and (found := DECLARED_COLUMNS.match(text)):
            renamed = {"form": TOKENS, "lemma": "lemmas", "ner": NER_TAGS}
            declared = tuple(renamed.get(name, name) for name in found[1].lower().split())
        lines = [line.rstrip("\r") for line in text.split("\n" if "\n" in text else "\r")]
        lines = lines[bool(number) : -1 if len(chunk.data) > PEEK_BYTES // 4 and len(lines) > 2 else None]  # cut ones
        lines = [line for line in lines if not line.startswith(DOCUMENT_START) and not _may_be_comment(line)]
        if any(line.strip(" \t") for line in lines):
            return _layout_of(lines, request.settings.column_names or declared)
    return None


def _may_be_comment(line: str) -> bool:
    return line.startswith("#") and not IOB_TAG.fullmatch(line.split()[-1])


def _cells_of(line: str, *, has_tabs: bool) -> list[str]:
    if has_tabs:
        return [cell.strip(" ") or cell for cell in line.rstrip(" \t").split("\t") if cell]
    return SPACES.split(line.strip(" \t"))


def _layout_of(lines: list[str], given_names: tuple[str, ...]) -> ConllLayout:
    filled = [line for line in lines if line.strip(" \t")]
    has_tabs = 2 * sum("\t" in line and not ALIGNED.search(line) for line in map(str.strip, filled)) >= len(filled)
    is_header = HEADER.fullmatch(filled[0].strip()) or filled[0].lower().split() == [*map(str.lower, given_names)]
    layout = ConllLayout(given_names, has_tabs, header=filled[0] if is_header else None)
    rows: list[tuple[int, list[str]]] = []  # each word's place in its sentence, and its cells
    place = 0
    for line in lines:
        if not line.strip(" \t"):
            place = 0
        elif line != layout.header:
            cells = _cells_of(line, has_tabs=has_tabs)
            rows.append((place, cells))
            place += not (len(cells) >= len(CONLL_U) and NO_WORD_ID.fullmatch(cells[0]))
    if not rows:
        return replace(layout, names=given_names or USUAL_NAMES[4])
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    columns = list(zip(*(cells for _, cells in rows if len(cells) == width), strict=True))
    places = [place for place, cells in rows if len(cells) == width]
    is_numbered = width > 2 and _counts_words(columns[0], places)
    return replace(
        layout,
        names=given_names or (CONLL_U if is_numbered and width >= len(CONLL_U) else _name_columns(columns, places)),
        is_numbered=is_numbered,
        last_cells=frozenset(columns[-1]),
        longest_sentence=max(places) + 1,
    )


def _name_columns(columns: Sequence[Sequence[str]], places: Sequence[int]) -> tuple[str, ...]:
    """A column gets a name only if it is the one candidate for it. The others are `column_1` and so on."""
    indexes = range(len(columns))
    tagged = [index for index in indexes if _holds_tags(columns[index])]
    numbered = [index for index in indexes if len(columns) > 2 and _counts_words(columns[index], places)]
    usual = USUAL_NAMES.get(len(columns), ())
    fits_usual = usual and all(usual[index] in ("chunk_tags", NER_TAGS) for index in tagged)
    if len(usual) == 1 or (fits_usual and 0 not in numbered and (not tagged or tagged[-1] == indexes[-1])):
        return usual
    names = [f"column_{index + 1}" for index in indexes]
    others = [index for index in indexes if index not in tagged and index not in numbered]
    if numbered and numbered[0]:  # as in CoNLL-2012, where the document's name comes first
        others = [index for index in others if index > numbered[0]] or others
    if others:
        names[others.pop(0)] = TOKENS
    if len(candidates := tagged or others) == 1:
        names[candidates[0]] = NER_TAGS
    return tuple(names)


def _holds_tags(cells: Sequence[str]) -> bool:
    return 2 * cells.count("O") > len(cells) or 10 * sum(map(bool, map(IOB_TAG.fullmatch, cells))) > 9 * len(cells)


def _counts_words(cells: Sequence[str], places: Sequence[int]) -> bool:
    """Whether the column numbers the words of each sentence, from 0 or from 1."""
    steps = zip(["", *cells], cells, places, strict=False)
    fitting = sum(
        cell in ("0", "1") or bool(NO_WORD_ID.fullmatch(cell)) or cell in (str(place), str(place + 1), _next(before))
        for before, cell, place in steps
    )
    return 10 * fitting > 9 * len(cells) and (len(set(cells)) > 2 or len(set(cells)) == len(set(places)))


def _next(number: str) -> str | None:
    return str(int(number) + 1) if number.isdecimal() and len(number) < 10 else None


@dataclass(slots=True)
class _Sentence:
    position: int  # of its first line, or of its faulty one
    cells: list[str] = field(default_factory=list)  # of all its words, back to back
    metadata: dict[str, str] = field(default_factory=dict)
    fault: RecordFault | None = None


def head(file: File, request: ReadRequest) -> FileHead:
    """The file's columns as lists, and each sentence's text."""
    if not (layout := find_layout(file, request)):
        return FileHead(None)
    notes = []
    if layout.header:
        notes.append(f"{file.path}: left out the line {layout.header!r:.60}, which names the columns.")
    if layout.longest_sentence > SUSPECT_WORDS:
        notes.append(f"{file.path} has over {SUSPECT_WORDS:,} words in a row with no blank line, read as one sentence.")
    return FileHead(_check_columns(file, request, layout), tuple(notes))


def split(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    """Split the file between sentences, into pieces of about `size` bytes."""
    return split_by_seeking(file, request, size, lambda: ParagraphEndScanner(at_line_start=False))


def read(piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
    """The wanted columns of the piece's sentences."""
    if layout := find_layout(piece.file, request):
        types = _check_columns(piece.file, request, layout)
        wanted = {name: types[name] for name in request.wanted(types) if name in types}
        chunks, scanner = read_piece_chunks(piece, request), ParagraphEndScanner(at_line_start=True)
        frames = read_frames(chunks, scanner, memory, COST, LONGEST_SENTENCE_BYTES)
        yield from map(partial(_to_batch, layout, wanted), frames)


def _check_columns(file: File, request: ReadRequest, layout: ConllLayout) -> dict[str, pa.DataType]:
    """The types of the file's columns. Raises InputError if it lacks a wanted one."""
    if len(set(layout.names)) < len(layout.names):
        raise InputError(f"{file.path} would have two columns of one name.", "Give each its own with --column-names.")
    types = dict.fromkeys(layout.names, pa.list_(pa.string()))
    for name in [TEXT] * (TOKENS in types) + [SENTENCE_ID] * layout.is_numbered:
        types.setdefault(name, pa.string())
    hint = f" To name the {plural(len(layout.names), 'cell')} of a line yourself, pass --column-names."
    request.require_columns(file.path, types, hint)
    return types


def _to_batch(layout: ConllLayout, wanted: dict[str, pa.DataType], frame: RecordFrame) -> RawBatch:
    if frame.faults:
        sentences = [_Sentence(int(frame.positions[0]), fault=TOO_LONG)]
    else:
        parsed = _parse_sentences(layout, frame.text(), int(frame.positions[0]))
        sentences = [sentence for sentence in parsed if sentence.cells or sentence.fault]
    columns = {
        name: pa.array([None if one.fault else _get_value(layout, one, name) for one in sentences], kind)
        for name, kind in wanted.items()
    }
    faults = {row: sentence.fault for row, sentence in enumerate(sentences) if sentence.fault}
    return RawBatch(columns, np.array([sentence.position for sentence in sentences]), frame.done_bytes, faults)


def _get_value(layout: ConllLayout, sentence: _Sentence, name: str) -> list[str] | str | None:
    if name in layout.names:
        return sentence.cells[layout.names.index(name) :: len(layout.names)]
    if name == SENTENCE_ID:
        return sentence.metadata.get("sent_id")
    return sentence.metadata.get(TEXT) or " ".join(sentence.cells[layout.names.index(TOKENS) :: len(layout.names)])


def _parse_sentences(layout: ConllLayout, text: bytes, position: int) -> Iterator[_Sentence]:
    """The sentences of some whole paragraphs. One that has only comments has no cells."""
    sentence, width = _Sentence(position), len(layout.names)
    for raw in text.split(b"\n" if b"\n" in text else b"\r"):
        line, start = (
            raw.rstrip(b"\r").decode(errors="surrogateescape"),
            position,
        )
        position += len(raw) + 1
        fault = None
        if not line.strip(" \t") or line.startswith(DOCUMENT_START):
            yield sentence
            sentence = _Sentence(position)
        elif not line.isascii() and UNDECODED.search(line):
            fault = NOT_UNICODE.about("the line")
        elif line[0] == "#" and layout.is_comment(line, starts_sentence=not sentence.cells):
            if found := METADATA.match(line):
                sentence.metadata[found[1]] = found[2].strip(" \t")
        elif len(cells := layout.split(line)) != width:
            fault = _describe_misfit(layout, line, len(cells))
        elif not (layout.is_numbered and NO_WORD_ID.fullmatch(cells[0])) and (sentence.cells or line != layout.header):
            sentence.cells += cells
        if fault and not sentence.fault:
            sentence.fault, sentence.position = fault, start
    yield sentence


def _describe_misfit(layout: ConllLayout, line: str, count: int) -> RecordFault:
    remedy = "Put a tab between its cells" if layout.has_tabs else "Fix it, and use tabs if a word holds a space"
    return RecordFault(
        f"the line {line!r:.60} has {plural(count, 'cell')} for {plural(len(layout.names), 'column')}", remedy
    )
