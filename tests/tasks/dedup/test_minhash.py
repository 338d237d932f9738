import random

import numpy as np
import pytest
from support import BERT, GPT2, PROSE, SMOL, T5, XLMR, backend

from tokenmill.tasks.common.arrays import Tokens, lengths_to_offsets
from tokenmill.tasks.dedup import minhash
from tokenmill.tasks.dedup.shingles import FastDetokenizer, hash_shingles


def shingles_of(texts):
    return hash_shingles(texts, np.zeros(len(texts), bool), splits_lines=False)[0]


def shingle_set(text):
    words = text.casefold().split()
    return {tuple(words[n : n + 5]) for n in range(max(len(words) - 4, 1))}


def test_two_shingles_have_the_same_hash_only_if_they_have_the_same_words():
    texts = [text for text in PROSE if text.isascii()] + ["ab c", "a bc", "AB\n c", "c ab"]
    assert len(set(shingles_of(texts).ids.tolist())) == len(set().union(*map(shingle_set, texts)))


@pytest.mark.parametrize("changed", [1, 8, 30, 100])
def test_the_share_of_equal_minima_estimates_the_jaccard_similarity(changed):
    rng, errors = random.Random(changed), []
    for _ in range(60):
        one = [str(rng.random()) for _ in range(200)]
        texts = [" ".join(one), " ".join(one[changed:] + [str(rng.random()) for _ in range(changed)])]
        ones, others = map(shingle_set, texts)
        minima = minhash.compute_minhashes(shingles_of(texts))
        errors.append((minima[0] == minima[1]).mean() - len(ones & others) / len(ones | others))
    assert abs(np.mean(errors)) < 0.015
    assert np.std(errors) < 0.055  # 128 independent hashes give at most 0.044


@pytest.mark.parametrize("name", [GPT2, SMOL, BERT, T5, XLMR])
def test_spelled_ids_have_the_words_of_the_tokenizers_own_decoding(name):
    reference = backend(name)
    texts = ["Tokenization of unbelievably long words", "привет мир naïve", ""]
    ids = [reference.encode(text, add_special_tokens=False).ids for text in texts]
    tokens = Tokens(np.array([*ids[0], *ids[1]]), lengths_to_offsets(list(map(len, ids))))
    spelled = FastDetokenizer(reference.to_str().encode()).decode(tokens)
    expected = reference.decode_batch(ids, skip_special_tokens=False)
    assert ["".join(text.split()) for text in spelled] == ["".join(text.split()) for text in expected]
    assert spelled[0].split() == expected[0].split()
