import random
import re

import numpy as np
import pytest
from support import BERT, GPT2, PROSE, SMOL, T5, XLMR, backend

from tokenmill.tasks.common.arrays import Tokens, lengths_to_offsets
from tokenmill.tasks.dedup import minhash
from tokenmill.tasks.dedup.detokenize import ByteDetokenizer, FastDetokenizer
from tokenmill.tasks.dedup.records import WORD
from tokenmill.tasks.dedup.shingles import Shingler


def shingles_of(texts):
    data = [text.encode() if isinstance(text, str) else text for text in texts]
    tokens = Tokens(np.frombuffer(b"".join(data), np.uint8), lengths_to_offsets(list(map(len, data))))
    return Shingler(ByteDetokenizer()).hash_shingles(tokens, np.zeros(len(texts), bool), splits_lines=False)[0]


def shingle_set(text):
    words = re.findall(WORD, text.casefold())
    return {tuple(words[n : n + 5]) for n in range(max(len(words) - 4, 1)) if words}


def test_two_shingles_have_the_same_hash_only_if_they_have_the_same_words():
    rng, letters = random.Random(0), "aAsSßẞ\u017fkK\u212aﬃİσςΣ中\uff21\uff41😀\0 \n\x1c\x85\xa0\u3000"
    texts = [*PROSE, "ab c", "a bc", "AB\n c", "c ab", "", " "]
    texts += ["".join(rng.choices(letters, k=rng.choice([1, 2, 3, 30]))) for _ in range(5000)]
    assert len(set(shingles_of(texts).ids.tolist())) == len(set().union(*map(shingle_set, texts)))


def test_bytes_that_are_not_utf8_do_not_reach_into_the_next_text():
    rng = random.Random(0)
    texts = [rng.randbytes(rng.randrange(8)) for _ in range(500)]
    assert shingles_of(texts).ids.tolist() == [one for text in texts for one in shingles_of([text]).ids.tolist()]


@pytest.mark.parametrize("length", [3, 40, 900, 5000])
def test_samples_give_the_jaccard_similarity_exactly_unless_they_are_partial(length):
    rng = random.Random(length)
    running = [str(rng.randrange(3000)) for _ in range(2 * length)]
    texts = [" ".join(running[start : start + length]) for start in range(0, length + 1, length // 10 + 1)]
    shingles = shingles_of(texts)
    items = minhash.sample_items(minhash.pack_items(shingles, np.zeros_like(shingles.ids), 0))
    others = np.arange(len(texts))
    found = minhash.estimate_jaccard(minhash.split_items_by_text(items, len(texts)), 0 * others, others, np.inf)
    first, *_ = sets = list(map(shingle_set, texts))
    expected = [len(first & other) / len(first | other) for other in sets]
    assert found.tolist() == pytest.approx(expected, abs=0.05 * (length > minhash.SAMPLE_SIZE))


@pytest.mark.parametrize("changed", [1, 8, 30, 100])
def test_the_share_of_equal_minima_estimates_the_jaccard_similarity(changed):
    rng, errors = random.Random(changed), []
    for _ in range(60):
        one = [str(rng.random()) for _ in range(200)]
        texts = [" ".join(one), " ".join(one[changed:] + [str(rng.random()) for _ in range(changed)])]
        ones, others = map(shingle_set, texts)
        minima = np.full((2, minhash.HASHES), minhash.NO_SHINGLE)
        minhash.update_minhashes(minima, np.zeros(2, np.uint64), shingles_of(texts))
        errors.append((minima[0] == minima[1]).mean() - len(ones & others) / len(ones | others))
    assert abs(np.mean(errors)) < 0.015
    assert np.std(errors) < 0.055  # 128 independent hashes give at most 0.044


@pytest.mark.parametrize("name", [GPT2, SMOL, BERT, T5, XLMR])
def test_spelled_ids_have_the_words_of_the_tokenizers_own_decoding(name):
    reference = backend(name)
    texts = ["Tokenization of unbelievably long words", "привет мир naïve", ""]
    ids = [reference.encode(text, add_special_tokens=False).ids for text in texts]
    tokens = Tokens(np.array([*ids[0], *ids[1]]), lengths_to_offsets(list(map(len, ids))))
    detokenizer = FastDetokenizer(reference.to_str().encode())
    spelled = detokenizer.spell(tokens).cast("string").to_pylist()
    shingles, _ = Shingler(detokenizer).hash_shingles(tokens, np.zeros(3, bool), splits_lines=False)
    assert shingles.ids.tolist() == shingles_of(spelled).ids.tolist()
    expected = reference.decode_batch(ids, skip_special_tokens=False)
    assert ["".join(text.split()) for text in spelled] == ["".join(text.split()) for text in expected]
    assert spelled[0].split() == expected[0].split()
