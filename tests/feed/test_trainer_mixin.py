"""`tokenmill.Trainer` and `TrainerMixin`: a loader's steps are the optimizer's, and its state is in the checkpoint."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from servers import free_ports
from support import flat, numbered_text, read_rows, write_jsonl

import tokenmill
from tokenmill import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
services = pytest.mark.services


@pytest.fixture
def tiny():
    import train_tiny_model

    return train_tiny_model


def rows_at(loader, step):
    batch = loader.batch_at(step)
    return [row[mask == 1].tolist() for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]


@pytest.mark.parametrize(
    "kind", [pytest.param("plain", marks=services), pytest.param("sft", marks=pytest.mark.trainers)]
)
def test_a_run_that_was_saved_on_two_processes_goes_on_with_the_same_batches_on_one(tiny, numbered, tmp_path, kind):
    import torch

    group = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_ports(1)[0]),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    words = [sys.executable, tiny.__file__, kind, numbered.data, tmp_path / "two"]
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            env = os.environ | group | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"}
            ranks.append(stack.enter_context(subprocess.Popen(words, env=env)))
            stack.callback(ranks[-1].kill)
        assert [rank.wait(170) for rank in ranks] == [0, 0]
    unbroken = tiny.by_step(flat(json.loads((tmp_path / f"two/seen-{rank}.json").read_text()) for rank in "01"))
    loader = tokenmill.load(numbered.data, global_batch_size=16, shuffle=True)
    assert unbroken == {step: rows_at(loader, step) for step in range(12)}

    for saved, accumulated in ((3, 1), (6, 4), (9, 2)):
        trainer, seen = tiny.build(
            kind, loader, tmp_path / "one", num_train_epochs=2, gradient_accumulation_steps=accumulated
        )
        trainer.train(str(tmp_path / f"two/checkpoint-{saved}"))
        assert tiny.by_step(seen) == {step: unbroken[step] for step in range(saved, 12)}
        assert trainer.state.epoch == 2
    final = type(trainer.model).from_pretrained(tmp_path / "two/checkpoint-12")
    torch.testing.assert_close(trainer.model.state_dict(), final.state_dict(), atol=1e-4, rtol=1e-3)


@services
@pytest.mark.parametrize("batching", [{"batch_size": 7}, {"batch_tokens": 40}])
def test_an_epoch_gives_each_row_once_though_the_data_and_the_batches_change(tiny, run, tmp_path, batching):
    (inputs := tmp_path / "in").mkdir()
    write_jsonl(inputs / "a.jsonl", [{"text": numbered_text(n)} for n in range(60)])
    first = tokenmill.load(run(inputs, append_eos=True), shuffle=True, **batching)
    trainer, before = tiny.build("plain", first, tmp_path / "model", max_steps=3)
    trainer.train()
    write_jsonl(inputs / "b.jsonl", [{"text": numbered_text(n)} for n in range(60, 100)])
    loader = tokenmill.load(data := run(inputs, append_eos=True), shuffle=True, **batching)
    trainer, after = tiny.build("plain", loader, tmp_path / "model", num_train_epochs=1, gradient_accumulation_steps=2)
    with pytest.raises(InputError, match='data="current"'):
        trainer.train(True)
    trainer.train(True, data="current")
    assert sorted(flat(rows for _, rows in before + after)) == sorted(row["input_ids"] for row in read_rows(data))
    assert trainer.state.epoch == 1
    last = max(tmp_path.glob("model/checkpoint-*"), key=lambda path: int(path.name.rpartition("-")[2]))
    (fresh := tokenmill.load(data, shuffle=True, **batching)).load_state_dict(
        json.loads((last / "tokenmill_loader.json").read_text())["loader"]
    )
    for traced in (loader, fresh):
        assert [data[record["row"]]["input_ids"] for record in traced.trace(4)] == tiny.by_step(after)[4]


@services
def test_a_mixture_of_packed_rows_is_trained_and_evaluated_with_no_settings(tiny, derive, numbered, tmp_path):
    packed = derive("pack", numbered.data, length=16)
    loader = tokenmill.load({"a": packed, "b": numbered.data}, global_batch_size=8)
    with pytest.raises(InputError, match="never ends"):
        tiny.build("plain", loader, tmp_path / "model")[0].train()
    trainer, seen = tiny.build("plain", loader, tmp_path / "model", max_steps=40, eval_dataset=packed, save_steps=30)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 1
    assert seen[39][1] == [flat(rows_at(loader, 39))]
    trainer, again = tiny.build("plain", loader, tmp_path / "model", max_steps=40)
    trainer.train(str(tmp_path / "model/checkpoint-30"))
    assert (again, trainer.loader.state_dict()["step"]) == (seen[30:], 40)


@services
@pytest.mark.parametrize("batching", [{"batch_size": 1}, {"batch_tokens": 3}])
def test_no_forward_pass_gets_an_empty_batch(tiny, run, tmp_path, batching):
    loader = tokenmill.load(run({"text": ["w1 w2"] * 10}), **batching)
    list(loader)  # a look at the batches takes no epoch from the run
    trainer, seen = tiny.build("plain", loader, tmp_path / "model", num_train_epochs=2, gradient_accumulation_steps=3)
    trainer.train()
    assert [len(rows) for _, rows in seen] == [1] * 18


@services
def test_a_model_that_is_no_causal_one_takes_classes_or_a_collator(tiny, run, tmp_path):
    import transformers

    config = transformers.BertConfig(vocab_size=104, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    source = {"text": ["w1 w2", "w3"] * 8, "mood": ["good", "bad"] * 8, "note": ["x"] * 16}
    labelled = tokenmill.load(run(source, label="mood", keep="note", emit="length"), batch_size=4, keep="note")
    trainer, seen = tiny.build("plain", labelled, tmp_path / "a", transformers.BertForSequenceClassification(config))
    trainer.train()
    assert len(seen) == 12

    plain, model = (
        tokenmill.load(run(source, output=tmp_path / "plain"), batch_size=4),
        transformers.BertForMaskedLM(config),
    )
    with pytest.raises(InputError, match="no labels, and BertForMaskedLM is no causal language model"):
        tiny.build("plain", plain, tmp_path / "b", model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tmp_path / "plain/.tokenmill/tokenizer", mask_token="w99", pad_token="<pad>"
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.9)
    trainer, seen = tiny.build("plain", plain, tmp_path / "b", model, data_collator=collator)
    trainer.train()
    assert tokenizer.mask_token_id in flat(flat(rows for _, rows in seen))


@services
def test_what_cannot_keep_its_place_is_refused(tiny, numbered, tmp_path):
    loader = tokenmill.load(numbered.data, global_batch_size=8)
    with pytest.raises(InputError, match="cannot be divided among 1 rank with 3 steps"):
        tiny.build("plain", loader, tmp_path, gradient_accumulation_steps=3)
    with pytest.raises(InputError, match="must be a loader of tokenmill.load"):
        tiny.build("plain", tokenmill.open(numbered.data), tmp_path)
    trainer, _ = tiny.build("plain", loader, tmp_path, max_steps=3)
    trainer.train()
    Path(tmp_path, "checkpoint-3/tokenmill_loader.json").unlink()
    with pytest.raises(InputError, match="checkpoint-3 has no sound tokenmill_loader.json"):
        trainer.train(True)
