"""The exports for nanoGPT, llm.c and OLMo-core. `benchmarks/exports.py` reads them with those tools' own code."""

import gzip
import json
from itertools import accumulate, pairwise

import numpy as np
import pytest
from support import WORDS, flat, read_rows, words
from tokenizers import Tokenizer, models, pre_tokenizers

from tokenmill import InputError

pytestmark = pytest.mark.filterwarnings("ignore:The text spells")  # the EOS is one of the words


@pytest.fixture
def tokenized(run, numbered):
    def tokenized(largest):
        tokenizer = Tokenizer(models.WordLevel({word: largest - n for n, word in enumerate(WORDS)}, "w0"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return run(numbered.text, tokenizer=tokenizer, append_eos=True, eos_token="w99")

    return tokenized


def test_nanogpt_gets_one_file_of_16_bit_ids(tokenized, derive, tmp_path):
    derive("export", data := tokenized(65_535), to="nanogpt")
    [path] = (tmp_path / "export").glob("*.bin")
    assert np.fromfile(path, "<u2").tolist() == flat(data["input_ids"])


def test_nanogpt_is_refused_larger_ids(tokenized, derive):
    with pytest.raises(InputError, match="ids of 16 bits.*65,537 tokens"):
        derive("export", tokenized(65_536), to="nanogpt")


@pytest.mark.parametrize(
    ("largest", "header", "dtype"), [(65_535, [20240520, 1], "<u2"), (65_536, [20240801, 7], "<u4")]
)
def test_llmc_gets_its_header_before_the_ids(tokenized, derive, tmp_path, largest, header, dtype):
    derive("export", data := tokenized(largest), to="llmc")
    [path] = (tmp_path / "export").glob("*.bin")
    assert np.fromfile(path, "<i4", 256).tolist() == [*header, data.summary["tokens"], *[0] * 253]
    assert np.fromfile(path, dtype, offset=1024).tolist() == flat(data["input_ids"])


@pytest.mark.parametrize(
    ("largest", "dtype", "is_packed"), [(255, "u1", False), (256, "<u2", True), (65_536, "<u4", False)]
)
def test_olmo_gets_the_borders_and_the_id_of_each_document(tokenized, derive, tmp_path, largest, dtype, is_packed):
    data = tokenized(largest)
    derive("export", derive("pack", data, length=32, strategy="best-fit") if is_packed else data, to="olmo")
    found = []
    for path in (tmp_path / "export").glob("*.npy"):
        ids, lines = np.fromfile(path, dtype), gzip.decompress(path.with_suffix(".csv.gz").read_bytes()).decode()
        rows = [line.split(",") for line in lines.splitlines()]
        found += [(record, ids[int(start) : int(end)].tolist()) for start, end, record, _, _ in rows]
        assert [(int(row[0]), int(row[1])) for row in rows] == list(
            pairwise(accumulate((len(one) for _, one in found[-len(rows) :]), initial=0))
        )
    assert sorted(found) == sorted((data.trace(row)[0]["id"], ids) for row, ids in enumerate(data["input_ids"]))


def test_olmo_gets_the_masks_and_json_lines_every_column(run, derive, tmp_path):
    source = {"prompt": [words(3)], "answer": ["w7 w8"], "blob": [b"\xff"]}
    data = run(source, prompt="prompt", completion="answer", keep="blob")
    with pytest.warns(UserWarning, match="left out: 'blob'"):
        derive("export", data, to="olmo")
    [mask], [row] = (tmp_path / "export").glob("*.mask"), read_rows(data)
    assert np.fromfile(mask, np.bool_).tolist() == [label != -100 for label in row["labels"]]
    derive("export", data, "lines", to="jsonl")
    assert [json.loads(path.read_text()) for path in (tmp_path / "lines").glob("*.jsonl")] == [row | {"blob": "/w=="}]
