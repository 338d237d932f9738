"""Kernels that split English into words as spaCy does, and measure those words for the quality filters.

The filters' thresholds were tuned on spaCy's words, among which punctuation counts. spaCy cuts at whitespace, peels
prefixes and suffixes off each chunk, and splits what is left at its infixes, unless that is a URL or an exception.
Only its common exceptions are known here. The kernels work on code points, which `load_char_classes` classifies.
"""

import string
import sys
import unicodedata
from functools import cache

import numpy as np

from tokenmill.tasks.common.arrays import Bools, Hashes, Ints
from tokenmill.tasks.encode.compiled.kernel import HASH_MULTIPLIER, i64, inline, kernel
from tokenmill.tasks.encode.unicode import load_or_build_table, to_code_points

# A letter with no case, as in Chinese, is both LOWER and UPPER.
SPACE, LOWER, UPPER, DIGIT, QUOTE, ICON, CURRENCY, PREFIX, SUFFIX = (1 << bit for bit in range(9))
BEFORE_PERIOD, HYPHEN, SEPARATOR, HOST, SYMBOL, PUNCTUATION, TERMINAL = (1 << bit for bit in range(9, 16))
LETTER = LOWER | UPPER

TERMINALS = ".!?。！？．｡‼‽⁇⁈⁉؟۔।॥"
_MARKS = "…,:;!?¿؟¡()[]{}<>_#*&。？！，、；：～·।،۔؛٪"
_QUOTES = "'\"”“`‘´’‚,„»«「」『』（）〔〕【】《》〈〉⟦⟧"
_CURRENCIES = "$£¥฿﷼" + "".join(map(chr, range(0x20A0, 0x20C0)))
_CONTROLS = "".join(map(chr, [*range(32), *range(127, 160)]))
MEMBERS = {
    DIGIT: string.digits,
    QUOTE: _QUOTES,
    CURRENCY: _CURRENCIES,
    PREFIX: f"§%=—–{_MARKS}{_QUOTES}{_CURRENCIES}",
    SUFFIX: f"—–{_MARKS}{_QUOTES}",
    BEFORE_PERIOD: f"%²-+|{string.digits}{_MARKS}{_QUOTES}",
    HYPHEN: "-–—~",
    SEPARATOR: ":<>=/",
    HOST: string.ascii_letters + string.digits,
    # A word that has only these is not counted by Gopher's rules on the number and the length of words.
    SYMBOL: f"{string.punctuation}{_CONTROLS}{TERMINALS}—–“”„’´«»《》〈〉【】「」（），、；：％～…∶━►１",
    TERMINAL: TERMINALS,
}

PERIOD, COMMA, PLUS, MINUS, STAR, CARET, SLASH, COLON, AT, UNDERSCORE = b".,+-*^/:@_"
QUESTION, HASH, DOLLAR, APOSTROPHE, LOWER_S, UPPER_S = b"?#$'sS"
ELLIPSIS, EM_DASH, CURLY_APOSTROPHE = map(ord, "…—’")

# The values of the lexicon. An exception's has a bit for each place at which it is cut, and the first is always set.
LONGEST_ENTRY, LEXICON_BITS = 12, 13
EXCEPTION, UNIT, STOP_WORD_SHIFT = 1, 1 << LONGEST_ENTRY, LONGEST_ENTRY + 1
STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
UNITS = "km m m² m³ dm cm mm ha µm nm yd in ft kg g mg µg t lb oz m/s km/h mph hPa Pa mb MB kb KB gb GB tb TB T G M K %"
LONGEST_UNIT = 4
UNSPLIT = """
a.m. p.m. e.g. E.g. E.G. i.e. I.e. I.E. vs. v.s. co. Co. Corp. Inc. Ltd. Bros. Mr. Mrs. Ms. Dr. Prof. Jr. St. Mt. Gen.
Gov. Rep. Rev. Sen. Adm. Ph.D. Messrs. Jan. Feb. Mar. Apr. Jun. Jul. Aug. Sep. Sept. Oct. Nov. Dec. Ala. Ariz. Ark.
Calif. Colo. Conn. Del. Fla. Ga. Ia. Id. Ill. Ind. Kan. Ky. La. Mass. Md. Mich. Minn. Miss. Mo. Mont. Neb. Nev. Okla.
Ore. Pa. Tenn. Va. Wash. Wis. and/or w/o o'clock 's 'S ’s 'd 're 'em 'll '' C++ <space> \\t \\n \\")
:) :-) :)) ;) ;-) :( :-( (: ): (; =) (= =( =] [= :] [: :} :/ :-/ =/ :| =| :> :* :D :-D :P :p :o :O :x :X :0 :1 :3 =3
8) 8-) <3 ._. ^_^ -_- >.< :()
"""
# A bar stands where an exception is cut.
FUSED = "can|not gon|na got|ta let|'s c'm|on i|'m i|m"
NEGATED = "ca could do does did had may might must need ought sha should wo would ai are is was were have has"
SUBJECTS = "i you he she it we they who what when where why how there that this these those"
# These are no contractions without their apostrophe.
LOOKALIKES = ("is", "ire", "ill", "its", "here", "hell", "shell", "shed", "were", "well", "whore", "lets")


@cache
def load_char_classes() -> Ints:
    """The class bits of each code point, such as LOWER and PREFIX."""
    return load_or_build_table("word classes", _classify_chars)


def _classify_chars() -> Ints:
    by_category = {"Ll": LOWER, "Lu": UPPER, "Lt": UPPER, "Lo": LETTER, "Lm": LETTER, "So": ICON | PREFIX | SUFFIX}
    by_category |= {f"P{kind}": PUNCTUATION for kind in "cdseifo"}
    chars = map(chr, range(sys.maxunicode + 1))
    classes = np.fromiter((by_category.get(unicodedata.category(c), SPACE * c.isspace()) for c in chars), np.uint16)
    classes[0xA1:0x10000] |= HOST
    for bit, members in MEMBERS.items():
        classes[to_code_points(members)] |= bit
    return classes


def _list_exceptions() -> list[str]:
    contractions = [
        *FUSED.split(),
        *(f"{verb}|n't" for verb in NEGATED.split()),
        *(f"{subject}|'{ending}" for subject in SUBJECTS.split() for ending in ("ll", "d", "ve", "re", "s")),
        *(f"{verb}|'ve" for verb in ("could", "might", "must", "should", "would")),
    ]
    spellings = (word.replace("'", mark) for word in contractions for mark in ("'", "’", ""))
    usual = [word for word in spellings if word.replace("|", "") not in LOOKALIKES]
    return [*usual, *map(str.capitalize, usual)]


@cache
def build_lexicon() -> Hashes:
    """A hash table of the exceptions, the units and the stop words. A row is a hash and its value."""
    values = dict.fromkeys([*UNSPLIT.split(), *(f"{letter}." for letter in string.ascii_lowercase)], EXCEPTION)
    for spelling in _list_exceptions():
        values[spelling.replace("|", "")] = EXCEPTION | 1 << spelling.index("|")
    values |= dict.fromkeys(UNITS.split(), UNIT)
    values |= {word: 1 << STOP_WORD_SHIFT + number for number, word in enumerate(STOP_WORDS)}
    lexicon = np.zeros((1 << LEXICON_BITS, 2), np.uint64)
    for word, value in values.items():
        _insert(lexicon, to_code_points(word), value)
    return lexicon


@inline
def _mix(state: np.uint64, value: np.uint64) -> np.uint64:
    product = (state ^ value) * HASH_MULTIPLIER
    return product ^ product >> np.uint64(32) | np.uint64(1)  # 0 marks an empty slot


@inline
def _hash_chars(chars: Ints, start: int, end: int) -> np.uint64:
    state = np.uint64(0)
    for at in range(start, end):
        state = _mix(state, np.uint64(chars[at]) << np.uint64(1))
    return state


@inline
def _find_slot(table: Hashes, key: np.uint64) -> int:
    """The row of a hash table that has this key, or else the empty one that it would get."""
    mask = len(table) - 1
    slot = i64(key >> np.uint64(20)) & mask
    while table[slot, 0] and table[slot, 0] != key:
        slot = slot + 1 & mask
    return slot


@kernel
def _insert(lexicon: Hashes, word: Ints, value: int) -> None:
    key = _hash_chars(word, 0, len(word))
    slot = _find_slot(lexicon, key)
    lexicon[slot, 0], lexicon[slot, 1] = key, value


@inline
def _look_up(lexicon: Hashes, chars: Ints, start: int, end: int) -> int:
    if end - start > LONGEST_ENTRY:
        return 0
    return i64(lexicon[_find_slot(lexicon, _hash_chars(chars, start, end)), 1])


@inline
def _run_length(chars: Ints, at: int, limit: int, step: int) -> int:
    """How often the character at a place stands in a row, going by `step` up to `limit`."""
    length = 1
    while at + length * step != limit and chars[at + length * step] == chars[at]:
        length += 1
    return length


@inline
def _prefix_length(chars: Ints, classes: Ints, start: int, end: int) -> int:
    if classes[chars[start]] & PREFIX:
        return 1
    if chars[start] == PLUS:
        return 0 if start + 1 < end and classes[chars[start + 1]] & DIGIT else 1
    periods = _run_length(chars, start, end, 1) if chars[start] == PERIOD else 0
    return periods if periods > 1 else 0


@inline
def _suffix_length(chars: Ints, classes: Ints, lexicon: Hashes, start: int, end: int) -> int:
    if start == end:
        return 0
    last = chars[end - 1]
    if classes[last] & SUFFIX:
        return 1
    if end - start == 1:
        return 0
    before = classes[chars[end - 2]]
    if last == PERIOD:
        if chars[end - 2] == PERIOD:
            return _run_length(chars, end - 1, start - 1, -1)
        follows_capitals = before & UPPER and end - start > 2 and classes[chars[end - 3]] & UPPER
        return 1 if before & (LOWER | BEFORE_PERIOD) or follows_capitals else 0
    if last in (LOWER_S, UPPER_S) and chars[end - 2] in (APOSTROPHE, CURLY_APOSTROPHE):
        return 2
    if before & DIGIT and (last == PLUS or classes[last] & CURRENCY):
        return 1
    for length in range(1, min(LONGEST_UNIT + 1, end - start)):
        if classes[chars[end - length - 1]] & DIGIT:
            return length if _look_up(lexicon, chars, end - length, end) & UNIT else 0
    return 0


@inline
def _infix_length(chars: Ints, classes: Ints, at: int, end: int) -> int:
    """The length of the infix at a place that is not the first of its chunk, or 0."""
    char, before = chars[at], classes[chars[at - 1]]
    if char == ELLIPSIS or classes[char] & ICON:
        return 1
    if at + 1 == end:
        return 0
    after = classes[chars[at + 1]]
    if char == PERIOD:
        if chars[at + 1] == PERIOD:
            return _run_length(chars, at, end, 1)
        return 1 if before & (LOWER | QUOTE) and after & (UPPER | QUOTE) else 0
    if char in (PLUS, MINUS, STAR, CARET) and before & DIGIT and (after & DIGIT or chars[at + 1] == MINUS):
        return 1
    if char == COMMA:
        return 1 if before & LETTER and after & LETTER else 0
    if not (classes[char] & (HYPHEN | SEPARATOR) and before & (LETTER | DIGIT)):
        return 0
    longest = 3 if char == MINUS else 2 if char == EM_DASH else 1
    length = _run_length(chars, at, min(at + longest, end - 1), 1)
    return length if classes[chars[at + length]] & LETTER else 0


@inline
def _is_host_and_path(chars: Ints, classes: Ints, at: int, end: int) -> bool:
    """Whether a domain or an IP address starts here, and only a port or a path follows it."""
    labels, numbers, is_top_level = 0, 0, False
    while True:
        first, shared = at, LOWER | DIGIT
        while at < end and (classes[chars[at]] & HOST or chars[at] in (MINUS, UNDERSCORE)):
            shared &= classes[chars[at]]
            at += 1
        if at == first or not classes[chars[first]] & classes[chars[at - 1]] & HOST:
            return False
        labels, numbers, is_top_level = labels + 1, numbers + (shared == DIGIT), shared == LOWER and at - first > 1
        if at == end or chars[at] != PERIOD:
            break
        at += 1
    if at + 2 < end and chars[at] == COLON and classes[chars[at + 1]] & classes[chars[at + 2]] & DIGIT:
        at += 1
        while at < end and classes[chars[at]] & DIGIT:
            at += 1
    is_host = (labels > 1 and is_top_level) or labels == numbers == 4
    return is_host and (at == end or chars[at] in (SLASH, QUESTION, HASH))


@inline
def _is_url(chars: Ints, classes: Ints, start: int, end: int) -> bool:
    may_be_scheme = True
    for at in range(start, end):
        follows_scheme = may_be_scheme and at > start + 4 and chars[at - 1] == chars[at - 2] == SLASH
        follows_scheme = follows_scheme and chars[at - 3] == COLON
        may_start_host = at == start or follows_scheme or (at > start + 1 and chars[at - 1] == AT)
        if may_start_host and _is_host_and_path(chars, classes, at, end):
            return True
        if at >= start + 3 and not classes[chars[at - 3]] & HOST:
            may_be_scheme = may_be_scheme and chars[at - 3] in (PLUS, MINUS, PERIOD, UNDERSCORE)
    return False


@inline
def _peel_affixes(chars: Ints, classes: Ints, lexicon: Hashes, start: int, end: int, cuts: Bools) -> tuple[int, int]:
    """Cut off a chunk's prefixes and suffixes, and return the range that is left."""
    while start < end and not _look_up(lexicon, chars, start, end) & EXCEPTION:
        prefix = _prefix_length(chars, classes, start, end)
        if prefix and _look_up(lexicon, chars, start + prefix, end) & EXCEPTION:
            suffix = 0
        else:
            suffix = _suffix_length(chars, classes, lexicon, start + prefix, end)
            if suffix and _look_up(lexicon, chars, start, end - suffix) & EXCEPTION:
                prefix = 0
        if not (prefix or suffix):
            break
        start, end = start + prefix, end - suffix
        cuts[start] = cuts[end] = True
    return start, end


@inline
def _cut_chunk(chars: Ints, classes: Ints, lexicon: Hashes, first: int, last: int, cuts: Bools) -> None:
    start, end = _peel_affixes(chars, classes, lexicon, first, last, cuts)
    places = _look_up(lexicon, chars, start, end)
    if places & EXCEPTION:
        for place in range(1, end - start):
            cuts[start + place] = places >> place & 1
        return
    at, has_infix = start + 1, False
    while at < end:
        length = 0 if classes[chars[at]] & LETTER else _infix_length(chars, classes, at, end)
        if length:
            if not has_infix and _is_url(chars, classes, start, end):
                return
            cuts[at] = cuts[at + length] = has_infix = True
        at += max(length, 1)


@inline
def _rejoin_pairs(chars: Ints, lexicon: Hashes, start: int, end: int, cuts: Bools) -> None:
    """Join two single characters that make an exception, as in `f(x):`, which spaCy takes to end with an emoticon."""
    for at in range(start, end - 1):
        if cuts[at] and cuts[at + 1] and cuts[at + 2] and _look_up(lexicon, chars, at, at + 2) == EXCEPTION:
            cuts[at + 1] = False


@kernel
def cut_words(chars: Ints, classes: Ints, lexicon: Hashes, cuts: Bools) -> int:
    """Mark where words start or end, and count them. `cuts` is all False, and one longer than the text."""
    at = count = i64(0)  # Numba would compile each callee again for a literal
    while at < len(chars):
        start, is_letters = at, True
        while at < len(chars) and not classes[chars[at]] & SPACE:
            is_letters &= classes[chars[at]] & LETTER != 0
            at += 1
        if at > start:
            cuts[start] = cuts[at] = True
            if not is_letters or _look_up(lexicon, chars, start, at) & EXCEPTION:
                _cut_chunk(chars, classes, lexicon, start, at, cuts)
                _rejoin_pairs(chars, lexicon, start, at, cuts)
            for place in range(start, at):
                count += cuts[place]
        at += 1
    return count


@kernel
def measure_words(
    chars: Ints, classes: Ints, lexicon: Hashes, cuts: Bools, hashes: Hashes, lengths: Ints
) -> tuple[int, int, int, int, int]:
    """Fill in each word's hash and length, and return the fields of a `WordCounts`."""
    at = number = plain_words = plain_chars = lettered_words = stop_words = sentences = 0
    has_ended = True
    while at < len(chars):
        start, shared, seen = at, classes[chars[at]], classes[chars[at]]
        at += 1
        if seen & SPACE:
            continue
        while not cuts[at]:
            shared, seen = shared & classes[chars[at]], seen | classes[chars[at]]
            at += 1
        hashes[number], lengths[number] = _hash_chars(chars, start, at), at - start
        stop_words |= i64(lexicon[_find_slot(lexicon, hashes[number]), 1]) >> STOP_WORD_SHIFT
        lettered_words += seen & LETTER != 0
        if not shared & SYMBOL:
            plain_words, plain_chars = plain_words + 1, plain_chars + at - start
        if not number or (has_ended and not shared & PUNCTUATION):
            sentences, has_ended = sentences + 1, False
        has_ended |= at - start == 1 and shared & TERMINAL != 0
        number += 1
    return plain_words, plain_chars, lettered_words, stop_words, sentences


@inline
def _hash_ngram(hashes: Hashes, start: int, size: int) -> np.uint64:
    state = np.uint64(0)
    for at in range(start, start + size):
        state = _mix(state, hashes[at])
    return state


@inline
def _count_chars(lengths: Ints, start: int, size: int) -> int:
    total = 0
    for at in range(start, start + size):
        total += lengths[at]
    return total


@kernel
def count_top_ngram_chars(hashes: Hashes, lengths: Ints, size: int, starts: Ints, table: Hashes) -> tuple[int, int]:
    """The characters in all copies of the most frequent n-gram, with its spaces. Of a tie, the earliest counts.

    `starts` are the words at which a repeated n-gram may start. Those at which one does move to its front, and their
    number is returned too. `table` is all 0, and has two columns and a power of two of rows, more than `starts`.
    """
    starts = starts[: np.searchsorted(starts, len(hashes) - size + 1)]
    for start in starts:
        key = _hash_ngram(hashes, start, size)
        slot = _find_slot(table, key)
        table[slot, 0] = key
        table[slot, 1] += np.uint64(1)
    most, top, repeated = 1, i64(0), 0
    for start in starts:
        copies = i64(table[_find_slot(table, _hash_ngram(hashes, start, size)), 1])
        if copies > most:
            most, top = copies, start
        starts[repeated] = start
        repeated += copies > 1
    return most * (_count_chars(lengths, top, size) + size - 1) if size <= len(hashes) else 0, repeated


@kernel
def count_duplicate_ngram_chars(hashes: Hashes, lengths: Ints, size: int, starts: Ints, table: Hashes) -> int:
    """The characters in n-grams at `starts` that have come before, without overlaps or spaces. `table` is empty."""
    counted_to = total = 0
    for start in starts:
        if counted_to <= start <= len(hashes) - size:
            key = _hash_ngram(hashes, start, size)
            slot = _find_slot(table, key)
            if table[slot, 0]:
                total, counted_to = total + _count_chars(lengths, start, size), start + size
            table[slot, 0] = key
    return total
