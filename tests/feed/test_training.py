"""Real models learn from what we feed them, and other tools read what we export."""

import csv
import operator
import random
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import islice, pairwise
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
from support import EOS, PROSE, WORDS, read_rows, word_tokenizer, words
from tokenizers import Tokenizer, models, pre_tokenizers

import tokenmill

pytestmark = [pytest.mark.services, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("way", ["stream", "load"])
def test_a_tiny_gpt2_learns_from_sqlite(client, tmp_path, way):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    with closing(sqlite3.connect(path := tmp_path / "docs.sqlite")) as db, db:
        db.execute("CREATE TABLE documents (title, text)")
        db.executemany(
            "INSERT INTO documents VALUES (?, ?)", [(None if n % 2 else "Help", text) for n, text in enumerate(PROSE)]
        )
    read, run = {"table": "documents", "text": "{title} {text}"}, {"client": client, "quiet": True}
    tokenizer = tokenmill.train(path, vocab_size=500, output=tmp_path / "tok", **read, **run)
    if way == "stream":
        shape = {"max_length": 64, "overflow": "window", "emit": ["length", "labels"]}
        loader = tokenmill.stream(path, tokenizer=tokenizer, batch_size=16, shuffle=True, steps=80, **read, **shape)
    else:
        data = tokenmill.tokenize(path, tokenizer=tokenizer, append_eos=True, output=tmp_path / "ids", **read, **run)
        packed = tokenmill.pack(data, length=64, output=tmp_path / "packed", **run)
        loader = tokenmill.load(packed, batch_size=16, shuffle=True, emit="labels")

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=500, n_positions=64, n_embd=32, n_layer=1, n_head=2))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-3), []
    for batch in islice(torch.utils.data.DataLoader(loader.torch(), batch_size=None), 80):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert len(losses) == 80
    assert fmean(losses[-10:]) < fmean(losses[:3]) - 1


@pytest.mark.parametrize("way", ["load", "stream"])
def test_the_trainer_learns_a_classifier_from_a_csv(run, tmp_path, out, way):
    import transformers

    rng = random.Random(0)
    with (path := tmp_path / "reviews.csv").open("w", newline="") as file:
        kinds = rng.choices([("good", WORDS[:10]), ("bad", WORDS[10:20])], k=400)
        csv.writer(file).writerows(
            [("text", "mood"), *((" ".join(rng.choices(w, k=rng.randint(1, 9))), mood) for mood, w in kinds)]
        )
    data = run(path, label="mood", tokenizer=word_tokenizer("<s> $A </s>"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / ".tokenmill/tokenizer")
    batches = tokenmill.load(data, batch_size=8, shuffle=True)
    if way == "stream":
        batches = tokenmill.stream(path, tokenizer=tokenizer, label="mood", batch_size=8, shuffle=True)
    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.set_seed(0)
    trainer = transformers.Trainer(
        transformers.BertForSequenceClassification(
            transformers.BertConfig(vocab_size=104, num_labels=len(data.classes), **size)
        ),
        transformers.TrainingArguments(
            tmp_path / "model",
            max_steps=120,
            learning_rate=5e-3,
            per_device_train_batch_size=1,
            dataloader_num_workers=2,
            accelerator_config={"dispatch_batches": False},
            report_to=[],
            save_strategy="no",
        ),
        data_collator=operator.itemgetter(0),
        train_dataset=batches.torch(),
        eval_dataset=tokenmill.load(data, batch_size=None).torch(),
        compute_metrics=lambda seen: {"accuracy": (seen.predictions.argmax(1) == seen.label_ids).mean()},
    )
    trainer.train()
    trainer.data_collator, trainer.args.dataloader_num_workers = transformers.DataCollatorWithPadding(tokenizer), 0
    assert trainer.evaluate()["eval_accuracy"] > 0.95


@pytest.fixture(params=[103, 65_510, 70_000])
def exported(request, run, client, numbered, tmp_path):
    """A function that exports, and the rows to expect. 65,510 takes 16 bits in one format and 32 in the other."""
    tokenizer = Tokenizer(models.WordLevel({word: request.param - n for n, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    data = run(numbered.text, tokenizer=tokenizer, append_eos=True, eos_token="w99")

    def export(to):
        tokenmill.export(data, to=to, output=tmp_path / to, client=client, quiet=True)
        return tmp_path / to

    return export, [row["input_ids"] for row in read_rows(data)]


def test_megatron_reads_the_export(exported):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    export, rows = exported
    dataset = IndexedDataset((export("megatron") / "data-path.txt").read_text().strip())
    assert [dataset[n].tolist() for n in range(len(dataset))] == rows
    assert dataset.document_indices.tolist() == list(range(len(rows) + 1))


@pytest.mark.parametrize("pairs", [1, 3])
def test_megatron_splits_and_repeats_the_export_of_200_small_shards(run, client, tmp_path, monkeypatch, pairs):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

    rng, length = random.Random(0), 32
    (corpus := tmp_path / "in.txt").write_text(
        "".join(" ".join(rng.choices(WORDS[10:], k=30)) + "\n" for _ in range(4000))
    )
    data = run(corpus, append_eos=True, partition_size=2400)
    assert len(data.files) == 200
    if pairs > 1:
        monkeypatch.setattr("tokenmill.tasks.derive.export.FILE_TOKENS", {"megatron": 35_000})
    tokenmill.export(data, to="megatron", output=tmp_path / "megatron", client=client, quiet=True)
    assert len(list(tmp_path.glob("megatron/*.bin"))) == pairs

    tokenizer = SimpleNamespace(vocab_size=104, eod=EOS, pad=None, unique_identifiers={"name": "words"})
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=length,
        blend=get_blend_from_list((tmp_path / "megatron/data-path.txt").read_text().split()),
        split="98,1,1",
        tokenizer=tokenizer,
        **dict.fromkeys(
            ["reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"], False
        ),
    )
    sizes = [3 * int(share * data.summary["tokens"]) // length for share in (0.98, 0.01, 0.01)]
    splits = BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()
    assert all(len(split) >= size for split, size in zip(splits, sizes, strict=True))

    # Five ids in a row tell a document from all others.
    owners = {tuple(row["input_ids"][at : at + 5]): n for n, row in enumerate(read_rows(data)) for at in range(26)}
    seen = [Counter() for _ in splits]
    for split, size, counts in zip(splits, sizes, seen, strict=True):
        for ids in (split[n]["tokens"].tolist() for n in range(size)):
            counts.update(owners[five] for at in range(length) if (five := tuple(ids[at : at + 5])) in owners)
    assert [round(len(counts) / 40) for counts in seen] == [98, 1, 1]
    assert sum(map(len, seen)) == len(set().union(*seen)) == 4000
    assert 2.5 < seen[0].total() / len(seen[0]) / 26 <= 3


def test_a_padding_free_batch_keeps_packed_documents_apart(run, client, tmp_path):
    from transformers import DataCollatorWithFlattening
    from transformers.modeling_flash_attention_utils import _is_packed_sequence, prepare_fa_kwargs_from_position_ids

    data = run({"text": [words(n) for n in (4, 2, 6, 1, 3)]}, append_eos=True)
    packed = tokenmill.pack(data, length=8, strategy="best-fit", output=tmp_path / "packed", client=client, quiet=True)
    [batch] = tokenmill.load(packed, batch_size=3, emit="labels").torch()
    assert not batch["attention_mask"].all()
    assert not _is_packed_sequence(batch["position_ids"], 3), "transformers now finds documents in several rows"

    [row] = tokenmill.load(packed, batch_size=3, emit="labels", padding_free=True).torch()
    assert _is_packed_sequence(row["position_ids"], len(row["input_ids"]))
    (borders, _), _ = prepare_fa_kwargs_from_position_ids(row["position_ids"])
    documents = [{"input_ids": row["input_ids"][0, a:b].tolist()} for a, b in pairwise(borders)]
    assert sorted(documents, key=str) == sorted(read_rows(data), key=str)
    expected = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)
    assert all(np.array_equal(row[name], value) for name, value in expected.items())


def test_datatrove_reads_the_export(exported):
    import humanize
    from datatrove.pipeline.tokens.merger import get_data_reader, load_doc_ends

    export, rows = exported
    found = []
    for path in sorted(export("datatrove").glob("*.ds")):
        name, count, short = path.with_suffix(".ds.metadata").read_text().split("\n")
        width = int(name.rpartition("|")[2])
        with path.with_suffix(".ds.index").open("rb") as index, path.open("rb") as ids:
            ends = load_doc_ends(index)
            documents = list(get_data_reader(ids, ends, width))
        found += [
            [int.from_bytes(ids[at : at + width], "little") for at in range(0, len(ids), width)] for ids in documents
        ]
        assert (int(count), short) == (ends[-1], humanize.metric(int(count), unit="T"))
    assert found == rows
