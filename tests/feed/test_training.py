"""Real models learn from what we feed them, and other tools read what we export."""

import csv
import operator
import random
import sqlite3
from contextlib import closing
from itertools import islice
from statistics import fmean

import pytest
from support import PROSE, WORDS, read_rows, word_tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers

import tokenmill

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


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
    datasets = [IndexedDataset(prefix) for prefix in (export("megatron") / "data-path.txt").read_text().split()]
    assert [dataset[n].tolist() for dataset in datasets for n in range(len(dataset))] == rows
    assert datasets[2].document_indices.tolist() == [0, 1, 2, 3]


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
