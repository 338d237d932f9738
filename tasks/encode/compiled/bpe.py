"""BPE: start from a word's bytes or characters, and keep merging the pair of lowest rank, leftmost first."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Bools, Bytes, Ints, Tokens, lengths_to_offsets
from tokenmill.tasks.encode.compiled.kernel import (
    HASH_MULTIPLIER,
    SECOND_HASH_MULTIPLIER,
    heap_pop,
    heap_push,
    highest_bit,
    i64,
    inline,
    kernel,
    low_bit_mask,
    lowest_bit,
    min_of_64,
    prefetch_all,
)
from tokenmill.tasks.encode.compiled.recipe import BPE_BITS
from tokenmill.tasks.encode.compiled.spans import read_byte_or_char, spans_from_bytes
from tokenmill.tasks.encode.compiled.trie import MISSING
from tokenmill.tasks.encode.compiled.words import WordTable, build_word_table, find_word_number
from tokenmill.tasks.encode.config import BYTE_ALPHABET, BYTE_TOKENS, byte_level_to_bytes, choose_id_dtype
from tokenmill.tasks.encode.unicode import CODE_POINTS

NO_RANK = NO_SYMBOL = 2**BPE_BITS - 1
EMPTY_SLOT = 2**63 - 1
PAIRS_PER_BUCKET, SEEDS = 4, 2**16
HALF_BITS = np.uint64(32)

ROW_BITS, WIDTH_BITS = 5, 6
ROWS, WIDTH = 1 << ROW_BITS, 1 << WIDTH_BITS
SHORT_WORD = WIDTH - 3  # symbols: a row has NO_SYMBOL on both sides of them, and a bit of an int64 for each
NO_PRIORITY = NO_RANK * WIDTH


class MergeRanks(NamedTuple):
    """The rank of each pair that a BPE merges, and the id that each merge gives, under a perfect hash.

    A pair can be in only one slot, and nearly all slots are used. So a lookup has no branch to guess wrong, and the
    table has its best chance to stay in the processor's cache.
    """

    seeds: Ints  # by bucket: the one with which its pairs hash to slots of their own
    slots: Ints  # the left id, the right id and the rank, in BPE_BITS each
    merged_ids: Ints  # the new id, by rank


def build_merge_ranks(lefts: Ints, rights: Ints, merged: Ints) -> MergeRanks:
    """Build the table from each merge's left, right and merged id, in the order of their ranks."""
    pairs, from_end = np.unique((lefts << BPE_BITS | rights)[::-1], return_index=True)  # of two, the later counts
    entries = pairs << BPE_BITS | len(merged) - 1 - from_end
    seeds = np.zeros(len(pairs) // PAIRS_PER_BUCKET + 1, np.uint16)
    buckets = ((pairs.astype(np.uint64) * HASH_MULTIPLIER >> HALF_BITS) * np.uint64(len(seeds)) >> HALF_BITS).astype(
        np.int64
    )
    sizes = np.bincount(buckets, minlength=len(seeds))
    bucketed, size = entries[np.argsort(buckets)], len(pairs)
    while True:
        size += size // 8 + 1
        ranks = MergeRanks(seeds, np.full(size, EMPTY_SLOT), merged.astype(np.int32))
        if _find_bucket_seeds(ranks, bucketed, lengths_to_offsets(sizes), np.argsort(-sizes)):
            return ranks


@inline
def _scale_hash(hashed: np.uint64, size: int) -> int:
    return i64((hashed >> HALF_BITS) * np.uint64(size) >> HALF_BITS)


@inline
def _find_rank_slot(ranks: MergeRanks, hashed: np.uint64, seed: int) -> int:
    return _scale_hash((hashed ^ np.uint64(seed) << np.uint64(16)) * SECOND_HASH_MULTIPLIER, len(ranks.slots))


@inline
def get_merge_rank(ranks: MergeRanks, left: int, right: int) -> int:
    """The rank of the merge of two ids, or NO_RANK."""
    pair = i64(left) << BPE_BITS | i64(right)
    hashed = np.uint64(pair) * HASH_MULTIPLIER
    slot = _find_rank_slot(ranks, hashed, ranks.seeds[_scale_hash(hashed, len(ranks.seeds))])
    # Only the pair's own slot is left with nothing but a rank.
    return min(i64(ranks.slots[slot]) ^ pair << BPE_BITS, NO_RANK)


@kernel
def _find_bucket_seeds(ranks: MergeRanks, entries: Ints, offsets: Ints, largest_first: Ints) -> bool:
    """Find a seed for each bucket. False if the table is too tight."""
    for bucket in largest_first:
        seed = 0
        while not _try_bucket_seed(ranks, entries[offsets[bucket] : offsets[bucket + 1]], seed):
            seed += 1
            if seed == SEEDS:
                return False
        ranks.seeds[bucket] = seed
    return True


@inline
def _try_bucket_seed(ranks: MergeRanks, entries: Ints, seed: int) -> bool:
    """Put all the entries in their slots, or none if a slot is taken."""
    for number in range(len(entries)):
        slot = _find_rank_slot(ranks, np.uint64(entries[number] >> BPE_BITS) * HASH_MULTIPLIER, seed)
        if ranks.slots[slot] != EMPTY_SLOT:
            for entry in entries[:number]:
                ranks.slots[_find_rank_slot(ranks, np.uint64(entry >> BPE_BITS) * HASH_MULTIPLIER, seed)] = EMPTY_SLOT
            return False
        ranks.slots[slot] = entries[number]
    return True


class ShortWordRows(NamedTuple):
    """Scratch space for merging short words, one in each row. A merge marks a symbol as gone, and moves none.

    Each merge of a word has to wait for the lookups of the one before. So many words are merged at a time, one merge
    each in turn, and the processor overlaps their waits.
    """

    symbols: Ints
    priorities: Ints  # rank * WIDTH + position, of the pair that starts there. At least NO_PRIORITY between uses.
    live_bits: Ints  # by row: a bit for each symbol that is left
    pending: Ints


class LinkedWord(NamedTuple):
    """A long word, as a linked list."""

    ranks: Ints
    previous: Ints
    following: Ints
    heap: Ints  # rank << 32 | position


def allocate_short_word_rows() -> ShortWordRows:
    """Scratch space for merging ROWS short words at a time."""
    return ShortWordRows(
        np.empty(ROWS * WIDTH, np.int32),
        np.full(ROWS * WIDTH, NO_PRIORITY, np.int32),
        np.empty(ROWS, np.int64),
        np.empty(ROWS, np.int64),
    )


def allocate_linked_word(longest: int) -> LinkedWord:
    """Scratch space for merging one word of up to `longest` symbols."""
    ranks, before, after = np.empty((3, longest), np.int32)
    # The heap starts with a pair a symbol, and each merge takes one and adds at most two.
    return LinkedWord(ranks, before, after, np.empty(2 * longest, np.int64))


@inline
def prepare_merge_row(ranks: MergeRanks, rows: ShortWordRows, row: int, count: int) -> None:
    """Prepare a row for merging. The caller has written its `count` symbols from its second cell on."""
    _reset_merge_row(rows, row, count)
    for at in range(1, count):
        _set_pair_priority(ranks, rows, row * WIDTH, at, at + 1)


@inline
def prepare_byte_merge_row(byte_ids: Ints, priorities: Ints, word: Bytes, rows: ShortWordRows, row: int) -> None:
    """Fill a row and prepare it for merging, if each byte of the word is a symbol. `priorities` is by two bytes."""
    _reset_merge_row(rows, row, len(word))
    base, pair = row * WIDTH, 0
    for at in range(len(word)):
        pair = (pair & 0xFF) << 8 | word[at]
        rows.symbols[base + at + 1], rows.priorities[base + at] = byte_ids[word[at]], priorities[pair] + at
    rows.priorities[base] = NO_PRIORITY


def build_pair_priorities(byte_ids: Ints, lefts: Ints, rights: Ints) -> Ints:
    """For each two bytes, the rank of their merge times WIDTH. `lefts` and `rights` are the ids of all merges."""
    byte_of = np.full(max(byte_ids.max(), lefts.max(initial=0), rights.max(initial=0)) + 1, -1)
    byte_of[byte_ids] = np.arange(256)
    ranks = np.flatnonzero((byte_of[lefts] >= 0) & (byte_of[rights] >= 0))
    priorities = np.full((256, 256), NO_PRIORITY, np.int32)
    priorities[byte_of[lefts[ranks]], byte_of[rights[ranks]]] = ranks * WIDTH
    return priorities.ravel()


@inline
def _reset_merge_row(rows: ShortWordRows, row: int, count: int) -> None:
    rows.symbols[row * WIDTH] = rows.symbols[row * WIDTH + count + 1] = NO_SYMBOL
    rows.live_bits[row], rows.pending[row] = low_bit_mask(count + 2), row


@inline
def merge_short_words(ranks: MergeRanks, rows: ShortWordRows, busy: int) -> None:
    """Merge the first `pending` rows until none has a pair left to merge."""
    while busy:
        # Two loops, so that a word's end is no branch.
        still = 0
        for number in range(busy):
            row = rows.pending[number] & ROWS - 1
            priority = min_of_64(rows.priorities, row * WIDTH)
            rows.pending[still] = priority * ROWS + row
            still += priority < NO_PRIORITY
        busy = still
        for number in range(busy):
            _merge_best_pair(ranks, rows, rows.pending[number] & ROWS - 1, rows.pending[number] >> ROW_BITS)


@inline
def _merge_best_pair(ranks: MergeRanks, rows: ShortWordRows, row: int, priority: int) -> None:
    base, at = row * WIDTH, priority & WIDTH - 1
    gone = lowest_bit(rows.live_bits[row] & ~low_bit_mask(at + 1))
    alive = rows.live_bits[row] = rows.live_bits[row] ^ (1 << gone)
    rows.symbols[base + at], rows.priorities[base + gone] = ranks.merged_ids[priority >> WIDTH_BITS], NO_PRIORITY
    _set_pair_priority(ranks, rows, base, highest_bit(alive & low_bit_mask(at)), at)
    _set_pair_priority(ranks, rows, base, at, lowest_bit(alive & ~low_bit_mask(at + 1)))


@inline
def _set_pair_priority(ranks: MergeRanks, rows: ShortWordRows, base: int, left: int, right: int) -> None:
    rows.priorities[base + left] = (
        get_merge_rank(ranks, rows.symbols[base + left], rows.symbols[base + right]) * WIDTH + left
    )


@inline
def copy_merged_row(rows: ShortWordRows, row: int, ids: Ints, size: int) -> int:
    """Append a merged row's symbols to `ids` at `size`, and return the new size."""
    # The NO_SYMBOL at each end is left out.
    alive = rows.live_bits[row] & low_bit_mask(highest_bit(rows.live_bits[row])) & ~1
    while alive:
        ids[size], size, alive = rows.symbols[row * WIDTH + lowest_bit(alive)], size + 1, alive & (alive - 1)
    return size


@inline
def merge_long_word(ranks: MergeRanks, symbols: Ints, count: int, chain: LinkedWord) -> int:
    """Merge one long word in place, in O(n log n). Returns how many symbols are left."""
    size = 0
    for at in range(count):
        chain.previous[at], chain.following[at], chain.ranks[at] = at - 1, at + 1, NO_RANK
        size = _push_merge_candidate(ranks, symbols, at, count, chain, size)
    while size:
        rank, at = chain.heap[0] >> 32, chain.heap[0] & low_bit_mask(32)
        size = heap_pop(chain.heap, size)
        if chain.ranks[at] != rank:
            continue  # a neighbour has merged since this pair was offered
        gone = chain.following[at]
        symbols[at], chain.following[at] = ranks.merged_ids[rank], chain.following[gone]
        chain.ranks[at] = chain.ranks[gone] = NO_RANK
        if chain.following[at] < count:
            chain.previous[chain.following[at]] = at
        size = _push_merge_candidate(ranks, symbols, at, count, chain, size)
        if chain.previous[at] >= 0:
            size = _push_merge_candidate(ranks, symbols, i64(chain.previous[at]), count, chain, size)
    kept = at = 0
    while at < count:
        symbols[kept] = symbols[at]
        kept, at = kept + 1, i64(chain.following[at])
    return kept


@inline
def _push_merge_candidate(ranks: MergeRanks, symbols: Ints, at: int, count: int, chain: LinkedWord, size: int) -> int:
    if chain.following[at] == count:
        return size
    rank = chain.ranks[at] = get_merge_rank(ranks, symbols[at], symbols[chain.following[at]])
    return size if rank == NO_RANK else heap_push(chain.heap, size, rank << 32 | at)


class BpeTables(NamedTuple):
    """A BPE model, as the tables that its kernel reads."""

    is_byte_level: bool
    initial_ids: Ints  # by byte or by code point, or MISSING
    word_end_ids: Ints  # the same for the last of a word, which may take a suffix
    fallback_ids: Ints  # by byte, for the characters that have no id
    unknown_id: int  # if MISSING, what has no id is left out
    fuses_unknown: bool
    ranks: MergeRanks
    is_byte_pair_merged: Bools  # by two bytes: some merge joins them. Empty unless each byte is a symbol.
    # See `build_pair_priorities`. Empty unless each byte is a symbol of its own, with no suffix.
    pair_priorities: Ints
    whole_words: WordTable  # under `ignore_merges`, the tokens that merging would miss
    whole_ids: Ints


def build_bpe(model: Mapping[str, Any], *, is_byte_level: bool) -> BpeTables:
    """Build the tables from the `model` of a `tokenizer.json`."""
    vocab = model["vocab"]
    ids = np.array([(vocab[a], vocab[b], vocab[a + b]) for a, b in model["merges"]], np.int64).reshape(-1, 3)
    initial_ids = _build_initial_ids(vocab, "", is_byte_level)
    last_ids = (
        _build_initial_ids(vocab, suffix, is_byte_level) if (suffix := model["end_of_word_suffix"]) else initial_ids
    )
    joinable = np.zeros(
        256 * 256 * (is_byte_level and MISSING not in initial_ids and MISSING not in last_ids), np.bool_
    )
    if len(joinable):
        pairs = (byte_level_to_bytes(left[-1:] + right[:1]) for left, right in model["merges"])
        joinable[[pair[0] << 8 | pair[1] for pair in pairs if len(pair) == 2]] = True
    are_bytes_symbols = len(joinable) and not suffix and len(set(initial_ids)) == len(initial_ids)
    bpe = BpeTables(
        is_byte_level=is_byte_level,
        initial_ids=initial_ids,
        word_end_ids=last_ids,
        fallback_ids=np.array(
            [vocab.get(token, MISSING) if model["byte_fallback"] else MISSING for token in BYTE_TOKENS]
        ),
        unknown_id=vocab.get(model["unk_token"], MISSING),
        fuses_unknown=model["fuse_unk"],
        ranks=build_merge_ranks(*ids.T),
        is_byte_pair_merged=joinable,
        pair_priorities=build_pair_priorities(initial_ids, *ids.T[:2]) if are_bytes_symbols else np.empty(0, np.int32),
        whole_words=build_word_table([]),
        whole_ids=np.empty(0, np.int32),
    )
    return _add_whole_words(bpe, vocab) if model["ignore_merges"] else bpe


def _add_whole_words(bpe: BpeTables, vocab: Mapping[str, int]) -> BpeTables:
    """Add the tokens that merging would not arrive at. Only for those does `ignore_merges` change anything."""
    spell = byte_level_to_bytes if bpe.is_byte_level else str.encode
    by_spelling = {word: token_id for token, token_id in vocab.items() if (word := spell(token))}
    words, ids = list(by_spelling), np.array(list(by_spelling.values()), np.int32)
    text, offsets = spans_from_bytes(words).text, lengths_to_offsets([len(word) for word in words]).astype(np.int32)
    merged = Tokens(np.zeros(len(text), choose_id_dtype(vocab.values())), np.zeros(len(offsets), np.int32))
    encode_bpe(bpe, text, offsets, merged)
    missed = np.flatnonzero((merged.lengths != 1) | (merged.ids[merged.offsets[:-1]] != ids))
    return bpe._replace(whole_words=build_word_table([words[number] for number in missed]), whole_ids=ids[missed])


def _build_initial_ids(vocab: Mapping[str, int], suffix: str, is_byte_level: bool) -> Ints:
    if is_byte_level:
        return np.array([vocab.get(char + suffix, MISSING) for char in BYTE_ALPHABET], np.int32)
    ids = np.full(CODE_POINTS, MISSING, np.int32)
    tokens = [token for token in vocab if len(token) == 1 + len(suffix) and token.endswith(suffix)]
    ids[[ord(token[0]) for token in tokens]] = [vocab[token] for token in tokens]
    return ids


def encode_bpe(bpe: BpeTables, text: Bytes, offsets: Ints, out: Tokens) -> None:
    """Write the ids of each word in `text` to `out`."""
    chain = allocate_linked_word(int((offsets[1:] - offsets[:-1]).max(initial=0)))
    _encode_bpe_words(bpe, text, offsets, allocate_short_word_rows(), np.empty(ROWS, np.int64), chain, out)


@kernel
def _encode_bpe_words(
    bpe: BpeTables, text: Bytes, offsets: Ints, rows: ShortWordRows, owners: Ints, chain: LinkedWord, out: Tokens
) -> None:
    size, filled = i64(out.offsets[0]), 0
    if offsets[len(offsets) - 1] - offsets[0] > len(bpe.ranks.slots) // 8:  # a byte for each of their cache lines
        prefetch_all(bpe.ranks.slots)
        prefetch_all(bpe.ranks.merged_ids)
    for word in range(len(offsets) - 1):
        start, end = i64(offsets[word]), i64(offsets[word + 1])
        whole = find_word_number(bpe.whole_words, text, start, end - start) if len(bpe.whole_ids) else -1
        while start < end:
            stop = end if whole >= 0 else _find_word_part_end(bpe.is_byte_pair_merged, text, start, end)
            is_long = stop - start > SHORT_WORD and whole < 0
            if is_long or filled == ROWS:
                size, filled = _merge_and_write_rows(bpe, rows, owners[:filled], out, size), 0
            if is_long:
                count = _write_symbols(bpe, text, start, stop, end, out.ids, size)
                size = out.offsets[word + 1] = size + merge_long_word(bpe.ranks, out.ids[size:], count, chain)
            else:
                if whole >= 0:
                    rows.symbols[filled * WIDTH + 1] = bpe.whole_ids[whole]
                    prepare_merge_row(bpe.ranks, rows, filled, 1)
                elif len(bpe.pair_priorities):
                    prepare_byte_merge_row(bpe.initial_ids, bpe.pair_priorities, text[start:stop], rows, filled)
                else:
                    count = _write_symbols(bpe, text, start, stop, end, rows.symbols, filled * WIDTH + 1)
                    prepare_merge_row(bpe.ranks, rows, filled, count)
                owners[filled], filled = word, filled + 1
            start = stop
    _merge_and_write_rows(bpe, rows, owners[:filled], out, size)


@inline
def _merge_and_write_rows(bpe: BpeTables, rows: ShortWordRows, owners: Ints, out: Tokens, size: int) -> int:
    """Merge the rows that are waiting, and write them out. Each is a word, or a part of one."""
    merge_short_words(bpe.ranks, rows, len(owners))
    for row in range(len(owners)):
        size = out.offsets[owners[row] + 1] = copy_merged_row(rows, row, out.ids, size)
    return size


@inline
def _find_word_part_end(joinable: Bools, text: Bytes, start: int, end: int) -> int:
    """Find where the next part of a word ends. A long word is merged in short parts that no merge could join."""
    if end - start <= SHORT_WORD or not len(joinable):
        return end
    for at in range(start + SHORT_WORD, start, -1):
        if not joinable[i64(text[at - 1]) << 8 | text[at]]:
            return at
    return end


@inline
def _write_symbols(bpe: BpeTables, text: Bytes, at: int, end: int, word_end: int, symbols: Ints, first: int) -> int:
    """Write the symbols that merging starts from. An unknown one waits for the next known one, as in the reference."""
    count, is_waiting = first, False
    while at < end:
        unit, after = read_byte_or_char(text, at, bpe.is_byte_level)
        symbol = bpe.word_end_ids[unit] if after == word_end else bpe.initial_ids[unit]
        if symbol != MISSING:
            if is_waiting:
                symbols[count], count, is_waiting = bpe.unknown_id, count + 1, False
            symbols[count], count = symbol, count + 1
        elif _has_byte_fallback(bpe, text, at, after):
            for byte in range(at, after):
                symbols[count], count = bpe.fallback_ids[text[byte]], count + 1
        elif bpe.unknown_id != MISSING:
            if is_waiting and not bpe.fuses_unknown:
                symbols[count], count = bpe.unknown_id, count + 1
            is_waiting = True
        at = after
    if is_waiting:
        symbols[count], count = bpe.unknown_id, count + 1
    return count - first


@inline
def _has_byte_fallback(bpe: BpeTables, text: Bytes, at: int, end: int) -> bool:
    while at < end and bpe.fallback_ids[text[at]] != MISSING:
        at += 1
    return at == end
