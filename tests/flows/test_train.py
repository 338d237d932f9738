"""`train` from end to end, on a real cluster. The stock trainer is the oracle."""

import json
import random
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from families import family, job_2
from support import BERT, GPT2, PROSE, ROBERTA, cli, files_under, hub, read_rows, tricky_texts, write_jsonl
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

import tokenmill
from tokenmill import InputError
from tokenmill.tasks.io.files import File, absolute_url
from tokenmill.tasks.vocab.count import FileWeight

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The tokenizer is byte-level and lacks")]

LINES = [line for text in PROSE[:30] for line in text.splitlines() if line.strip()]
SPECIALS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"]


@pytest.fixture
def train(client, out):
    return lambda source, **settings: tokenmill.train(
        source, **{"output": out, "client": client, "quiet": True} | settings
    )


@pytest.fixture
def corpus(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    for name, lines in (("a.txt", LINES[::2]), ("b.txt", LINES[1::2])):
        (folder / name).write_text("\n".join(lines))
    return folder


def summary(out):
    return json.loads((out / ".tokenmill/manifest.json").read_text())["totals"] | json.loads(
        (out / ".tokenmill/run.json").read_text()
    )


def model(tokenizer):
    return json.loads(tokenizer.to_str())["model"]


def stock_gpt2(texts, vocab_size, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    options |= {"special_tokens": ["<|endoftext|>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=vocab_size, show_progress=False, **options))
    return model(tokenizer)


@pytest.mark.parametrize("engine", ["compiled", "reference"])
def test_a_generator_of_lists_gives_the_stock_tokenizer_and_the_callers_objects_stay(train, out, engine):
    texts, untrained = LINES + tricky_texts(0, 500), job_2()
    trainer = trainers.BpeTrainer(vocab_size=2000, special_tokens=SPECIALS, show_progress=False)
    lists = (texts[start : start + 100] for start in range(0, len(texts), 100))
    with pytest.warns(UserWarning, match=r"byte-level and lacks \d+ of the 256 bytes"):
        trained = train(lists, tokenizer=untrained, trainer=trainer, engine=engine, partition_size="30KB")
    assert untrained.to_str() == job_2().to_str()
    untrained.train_from_iterator(texts, trainer)
    assert json.loads(trained.to_str()) | {"decoder": None} == json.loads(untrained.to_str())
    assert summary(out).items() >= {"exact": True, "engine": engine, "records": len(texts), "vocab_size": 2000}.items()

    loaded = AutoTokenizer.from_pretrained(out)
    assert [loaded.unk_token, loaded.cls_token, loaded.sep_token, loaded.pad_token, loaded.mask_token] == SPECIALS
    assert loaded("The Loop, twice")["input_ids"] == untrained.encode("The Loop, twice").ids
    assert trained.decode(trained.encode("The Loop, twice").ids) == "the loop, twice"


@pytest.mark.parametrize(
    "token", ["<doc>", "é é", AddedToken("<doc>", lstrip=True)], ids=["plain", "not ascii", "lstrip"]
)
def test_added_tokens_of_the_callers_tokenizer_count_as_the_stock_trainer_counts_them(train, token):
    untrained, trainer = job_2(), trainers.BpeTrainer(vocab_size=500, special_tokens=SPECIALS, show_progress=False)
    untrained.add_special_tokens([token])
    texts = [f"{line}  {token}x" for line in LINES[:200]]
    trained = train(iter(texts), tokenizer=untrained, trainer=trainer)
    untrained.train_from_iterator(texts, trainer)
    assert model(trained) == model(untrained)
    assert trained.encode(str(token)).tokens == [str(token)]


def test_wordpiece_has_the_stock_vocabulary(train, corpus, out):
    trained = train(corpus, preset="bert", vocab_size=1500, min_frequency=2)
    first = sorted(trained.get_vocab(), key=trained.token_to_id)[: summary(out)["alphabet_size"]]
    stock = Tokenizer(models.WordPiece())
    stock.normalizer, stock.pre_tokenizer = trained.normalizer, trained.pre_tokenizer
    stock.train_from_iterator(LINES, trainers.WordPieceTrainer(vocab_size=1500, min_frequency=2, special_tokens=first))
    assert model(trained) == model(stock)
    assert trained.encode("Loops").tokens == ["[CLS]", "loop", "##s", "[SEP]"]
    assert AutoTokenizer.from_pretrained(out)("a", "b")["token_type_ids"] == [0, 0, 0, 1, 1]


def test_the_command_trains_a_tokenizer_that_tokenize_loads(client, corpus, out, run, tmp_path):
    words = ["train", corpus / "a.txt", corpus / "b.txt", "--output", out, "--scheduler", client.scheduler.address]
    done = cli(*words, "--vocab-size", 1000, "--max-token-length", 6, "--json", check=True)
    trained = Tokenizer.from_file(str(out / "tokenizer.json"))
    assert model(trained) == stock_gpt2(LINES, 1000, max_token_length=6)
    for name, lines in (("a.txt", LINES[::2]), ("b.txt", LINES[1::2])):
        rate = sum(len(line.encode()) for line in lines) / sum(map(len, trained.encode_batch(lines)))
        assert json.loads(done.stdout)["bytes_per_token"][str(corpus / name)] == pytest.approx(rate, rel=0.1)
    assert "1,000 tokens" in cli("status", out, check=True).stdout
    assert "is sound" in cli("verify", out, check=True).stdout
    rows = read_rows(run({"text": ["any 中 text"]}, tokenizer=out, output=tmp_path / "ids", append_eos=True))
    assert trained.decode(rows[0]["input_ids"], skip_special_tokens=False) == "any 中 text<|endoftext|>"
    with pytest.raises(InputError, match="holds a trained tokenizer"):
        tokenmill.open(out)


@pytest.mark.parametrize("name", [ROBERTA, BERT, GPT2])
def test_like_points_the_template_at_the_new_ids(train, corpus, out, name):
    trained, old = train(corpus, like=hub(name), vocab_size=800, special_tokens=["<first>"]), hub(name)
    new = AutoTokenizer.from_pretrained(out)
    assert (len(new), trained.token_to_id("<first>")) == (800, 0)
    assert new.special_tokens_map.items() >= old.special_tokens_map.items()
    assert new.decode(new("a loop", "b")["input_ids"]) == old.decode(old("a loop", "b")["input_ids"])


def test_like_a_file_with_byte_fallback_loses_no_text(train, corpus, tmp_path):
    family("mistral").save(str(tmp_path / "like.json"))
    trained = train(corpus, like=tmp_path / "like.json", vocab_size=700)
    assert trained.decode(trained.encode("a loop 中").ids) == "a loop 中"


def test_llama3_starts_a_text_with_its_bos(train, corpus):
    assert train(corpus, preset="llama3", vocab_size=400).encode("1234").tokens[0] == "<|begin_of_text|>"


def test_merge_settings_can_change_with_no_new_count_and_others_are_refused(train, corpus, out):
    train(corpus, vocab_size=500, word_table="5MB")
    assert model(train(corpus, vocab_size=900, min_frequency=3, word_table="5MB")) == stock_gpt2(
        LINES, 900, min_frequency=3
    )
    assert summary(out).items() >= {"partitions_reused": 2, "workers": 0, "word_table": 5_000_000}.items()
    written = (out / "tokenizer.json").stat().st_mtime_ns
    train(corpus, vocab_size=900, min_frequency=3, word_table="5MB")
    assert (out / "tokenizer.json").stat().st_mtime_ns == written

    (corpus / "c.txt").write_text("zebra " * 500)
    assert model(train(corpus, vocab_size=900)) == stock_gpt2([*LINES, "zebra " * 500], 900)
    assert (summary(out)["partitions"], summary(out)["partitions_reused"]) == (3, 2)
    with pytest.raises(InputError, match="`split_by`: was line, now file"):
        train(corpus, vocab_size=900, split_by="file")
    with pytest.raises(InputError, match="recipe: was gpt2.*now bert"):
        train(corpus, vocab_size=900, preset="bert")


def test_a_sampled_tokenizer_is_not_replaced_by_an_exact_one_unasked(train, corpus):
    sampled = train(corpus, vocab_size=600, word_table="4KB").to_str()
    with pytest.raises(InputError, match="trained on a sample.*pass word_table=4000"):
        train(corpus, vocab_size=600)
    assert train(corpus, vocab_size=600, word_table=4000).to_str() == sampled
    assert model(train(corpus, vocab_size=600, merge_table="5MB")) == stock_gpt2(LINES, 600)


def test_any_merge_table_that_holds_the_words_gives_the_same_files(train, corpus, out):
    train(corpus, vocab_size=500, merge_table="5MB")
    first = files_under(out)
    shutil.rmtree(out)
    train(corpus, vocab_size=500, merge_table="6MB")
    assert files_under(out) == first
    assert summary(out)["word_table"] == 6_000_000


def test_lost_counts_are_made_again(train, corpus, out):
    first = train(corpus, vocab_size=500).to_str()
    shutil.rmtree(out / ".tokenmill/parts")
    (out / "tokenizer.json").write_text("{}")
    assert train(corpus, vocab_size=500).to_str() == first


@pytest.mark.parametrize("preset", ["gpt2", "bert"])
def test_a_sampled_result_depends_on_the_word_table_alone(train, corpus, out, preset, monkeypatch):
    settings = {"preset": preset, "vocab_size": 600, "word_table": "4KB", "overwrite": True}
    first = train(corpus, **settings).to_str()
    facts = summary(out)
    assert (facts["exact"], facts["threshold"] > 1, facts["kept_bytes"] <= 4000) == (False, True, True)
    assert facts["share_kept"] == facts["kept_bytes"] / facts["word_bytes"]
    monkeypatch.setattr("tokenmill.flows.training.words.RANGE_BYTES", 5000)
    assert train(corpus, partition_size="7KB", engine="reference", **settings).to_str() == first


def test_piles_that_are_too_large_are_spread_again(train, corpus, out, monkeypatch):
    monkeypatch.setattr("tokenmill.flows.training.words.RANGE_BYTES", 700)
    assert model(train(corpus, vocab_size=900)) == stock_gpt2(LINES, 900)
    assert len(list(out.glob(".tokenmill/parts/*"))) == 6


def test_weights_equal_repeats(train, corpus):
    assert model(train(corpus, vocab_size=900, weight={"a.txt": 3})) == stock_gpt2(LINES[::2] * 3 + LINES[1::2], 900)
    halved = train(corpus, vocab_size=900, weight={"*/b.*": 0.5}, min_frequency=2, overwrite=True)
    assert model(halved) == stock_gpt2(LINES[::2] * 2 + LINES[1::2], 900, min_frequency=4)


@pytest.mark.parametrize("kind", [pa.int64(), pa.uint64(), pa.float64(), pa.string()])
def test_a_table_of_counts_beyond_32_bits(train, tmp_path, kind):
    counts = pa.array([3 * 10**9, 10**9, 4 * 10**9, 10**9]).cast(kind)
    pq.write_table(pa.table({"word": ["ab", "cd", "ef", "ef"], "count": counts}), path := tmp_path / "counts.parquet")
    assert model(train(None, counts=path, vocab_size=260))["merges"] == [["e", "f"], ["a", "b"], ["c", "d"]]


def test_counts_as_a_spreadsheet_writes_them(train, tmp_path):
    (path := tmp_path / "counts.csv").write_text("word,count\nab,30.0\ncd,1.5E+03\nef,1.000\n")
    with pytest.raises(InputError, match="line 4"):
        train(path, counts=True, vocab_size=259)
    with pytest.warns(UserWarning, match="Skipped 1 bad record"):
        trained = train(path, counts=True, vocab_size=259, on_bad_record="skip")
    assert model(trained)["merges"] == [["c", "d"], ["a", "b"]]


@pytest.mark.parametrize(
    ("count", "message"), [(-1, "row 2: its count is not"), (None, "row 2"), (9 * 10**17, "64 bits")]
)
def test_bad_counts(train, tmp_path, count, message):
    pq.write_table(pa.table({"word": ["ab", "abcdefgh"], "count": [1, count]}), path := tmp_path / "counts.parquet")
    with pytest.raises(InputError, match=message):
        train(path, counts=True, vocab_size=300)


def test_common_words_become_tokens_among_ever_new_ones(train):
    rng = random.Random(0)
    lines = (" ".join(["", "common", "frequent", *(rng.randbytes(5).hex() for _ in range(5))]) for _ in range(30_000))
    assert train(lines, vocab_size=400, word_table="20KB").encode(" common frequent").tokens == ["Ġcommon", "Ġfrequent"]


@pytest.mark.parametrize("letters", ["ACGT", [chr(0x4E00 + n) for n in range(500)], None], ids=["dna", "han", "prose"])
def test_text_with_no_word_borders_fills_the_vocabulary_and_long_words_are_counted(train, out, letters):
    rng, whole = random.Random(0), " ".join(LINES)
    lines = [
        "".join(rng.choices(letters, k=20_000)) if letters else whole[n : n + 20_000] for n in range(0, 40_000, 1000)
    ]
    with pytest.warns(UserWarning, match="Cut 40 words of over 16 KiB"):
        assert train(iter(lines), tokenizer=Tokenizer(models.BPE()), vocab_size=3000).get_vocab_size() == 3000
    assert (summary(out)["cut_words"], summary(out)["exact"]) == (40, False)


def test_a_long_line_among_short_ones_is_counted_whole(train):
    lines = [*LINES[:50], " ".join(f"w{n % 700}x{n // 700}" for n in range(20_000)) + " zebra" * 30_000, *LINES[50:99]]
    assert model(train(iter(lines), vocab_size=1000)) == stock_gpt2(lines, 1000)


def test_a_whole_file_and_the_same_as_one_record(train, tmp_path):
    (tmp_path / "doc.txt").write_text(text := "\n\n\n".join(LINES[:200]))
    whole = model(train(tmp_path / "doc.txt", split_by="file", vocab_size=600))
    assert ["Ċ", "Ċ"] in whole["merges"]
    assert model(train(write_jsonl(tmp_path / "doc.jsonl", [{"text": text}]), vocab_size=600, overwrite=True)) == whole


def test_what_could_not_be_done_is_said(train, out):
    with pytest.warns(UserWarning, match="could not be filled: it has 258 of 1,000 tokens"):
        train(iter(["ab"]), vocab_size=1000)
    with pytest.warns(UserWarning, match="alone make 257 tokens, which is over --vocab-size"):
        train(iter(["ab"]), vocab_size=10)
    finished = (out / "tokenizer.json").read_bytes()
    with pytest.raises(InputError, match="no words to train on, in 2 records"):
        train(iter(["", "  "]), vocab_size=1000, preset="bert", overwrite=True)
    assert (out / "tokenizer.json").read_bytes() == finished


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"tokenizer": job_2(), "trainer": trainers.UnigramTrainer()}, "trainer is for Unigram"),
        (lambda: {"tokenizer": job_2(), "trainer": trainers.WordPieceTrainer()}, "trainer is for WordPiece"),
        (lambda: {"vocab_size": None}, "`vocab_size` is needed"),
        (lambda: {"like": GPT2, "preset": "bert"}, "Give one of them"),
        (lambda: {"preset": "gtp2"}, "choose one of gpt2, llama3, bert"),
        (lambda: {"weight": {"*.csv": 2}}, "matches none of the input files"),
        (lambda: {"counts": True}, "no column 'word'"),
        (lambda: {"vocab_size": 10**7, "memory": "200MB"}, "Use memory="),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_written(train, corpus, out, settings, message):
    with pytest.raises(InputError, match=message):
        train(corpus, **{"vocab_size": 500} | settings())
    assert not out.exists()


def test_a_dry_run_writes_nothing(train, corpus, out):
    assert train(corpus, vocab_size=500, dry_run=True, quiet=False)["partitions"] == 2
    assert not out.exists()


@pytest.mark.parametrize(
    ("glob", "matched"),
    [
        ("en*", [0, 2]),
        ("en", [2]),
        ("en/*.txt", []),
        ("en/**/*.txt", [2]),
        ("*/fr1.txt", [1]),
        ("/home/eng", [0, 1, 2]),
    ],
)
def test_a_weight_matches_within_the_input(glob, matched):
    files = [File(f"/home/eng/c/{name}", name, 0, "", "text", "") for name in ("en1.txt", "fr1.txt", "en/old/a.txt")]
    weight = FileWeight(tuple(filter(None, glob.split("/"))), tuple(filter(None, absolute_url(glob).split("/"))), 2)
    assert [number for number, file in enumerate(files) if weight.applies_to(file)] == matched


def test_decoders_undo_affixes_and_marked_spaces(train, corpus):
    marked = Tokenizer(models.BPE())
    marked.normalizer = family("llama2").normalizer
    for recipe in ({"like": hub(GPT2), "continuing_subword_prefix": "##"}, {"tokenizer": marked}):
        trained = train(corpus, vocab_size=600, overwrite=True, **recipe)
        assert trained.decode(trained.encode("The unbelievable loop").ids) == "The unbelievable loop"


def test_the_driver_does_not_load_numba(corpus, out):
    program = (
        f"import sys, tokenmill; tokenmill.train({str(corpus)!r}, output={str(out)!r}, preset='unigram', "
        "vocab_size=200, workers=1, dashboard='off', quiet=True); assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
