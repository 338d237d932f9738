"""Fine-tuning data through the flows: what is stored, what is derived from it, and how it is shown."""

import json
from types import SimpleNamespace

import dask.bag
import pyarrow.parquet as pq
import pytest
from chats import IGNORED, TEMPLATE, WEATHER, assistant, byte_tokenizer, streamed, trained, user
from support import BERT, GPT2, SMOL, T5, cli, hub, read_rows, write_jsonl

import tokenmill
from tokenmill import InputError
from tokenmill.flows.monitor.report import write_report
from tokenmill.tasks.io.folder import Folder

pytestmark = pytest.mark.slow

CHATS = [{"messages": [user(f"Count to {n}."), assistant(f"<b>{' one' * n}")]} for n in range(1, 41)]


def count_trained(rows):
    return sum(label != IGNORED for row in rows for label in row["labels"])


def pairs_of(rows):
    return sorted((row["input_ids"], row["labels"]) for row in rows)


@pytest.fixture(scope="module")
def chats(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    source = write_jsonl(folder / "in.jsonl", CHATS)
    settings = {"tokenizer": hub(SMOL), "chat": "messages", "partition_size": 2000, "client": client, "quiet": True}
    data = tokenmill.tokenize(source, output=folder / "data", **settings)
    return SimpleNamespace(data=data, path=folder / "data", source=source, rows=list(data))


@pytest.fixture
def derive(client, out):
    return lambda flow, data, **settings: flow(data, output=out / flow.__name__, client=client, quiet=True, **settings)


def test_the_rows_are_those_of_a_stream_and_the_summary_counts_what_is_trained(chats):
    assert chats.data.columns == ["input_ids", "labels"]
    assert pairs_of(chats.rows) == pairs_of(streamed(CHATS, hub(SMOL), chat="messages"))
    assert chats.data.summary["trained_tokens"] == count_trained(chats.rows)
    assert chats.data.summary["warnings"] == []


def test_a_bag_through_a_function_gives_the_same_rows(run, chats):
    bag = dask.bag.from_sequence([{"turns": chat["messages"]} for chat in CHATS], npartitions=2)
    data = run(bag, tokenizer=hub(SMOL), chat="messages", map=lambda batch: {"messages": batch["turns"]})
    assert list(data) == chats.rows


def test_shuffle_split_and_load_carry_the_masks(chats, derive):
    shuffled = derive(tokenmill.shuffle, chats.data)
    splits = derive(tokenmill.split, shuffled, fraction={"test": 0.3})
    assert pairs_of([*splits["train"], *splits["test"]]) == pairs_of(chats.rows)
    assert all(data.summary["trained_tokens"] == count_trained(data) for data in (shuffled, *splits.values()))
    batches = tokenmill.load(shuffled, batch_size=7, emit="labels")
    assert sum((batch["labels"] != IGNORED).sum() for batch in batches) == count_trained(chats.rows)


def test_packing_keeps_every_conversation_whole(chats, derive):
    packed = derive(tokenmill.pack, chats.data, length=200)
    documents = []
    for row in packed:
        ends = [sum(row["document_lengths"][: n + 1]) for n in range(len(row["document_lengths"]))]
        documents += [
            {name: row[name][a:b] for name in ("input_ids", "labels")} for a, b in zip([0, *ends], ends, strict=False)
        ]
    assert pairs_of(documents) == pairs_of(chats.rows)
    assert len(packed) < len(chats.rows) / 2
    assert packed.summary["trained_tokens"] == count_trained(chats.rows)
    assert derive(tokenmill.pack, chats.data, length=200).summary["partitions_reused"] == 1

    row = packed.to_hf()[0]
    assert row["seq_lengths"] == row["document_lengths"]
    assert row["position_ids"] == [place for length in row["seq_lengths"] for place in range(length)]
    [batch, *_] = tokenmill.load(packed, batch_size=2, padding_free=True)
    assert batch["labels"].tolist() == [packed[0]["labels"] + packed[1]["labels"]]
    assert batch["cu_seq_lens_q"].tolist() == [*(batch["position_ids"][0] == 0).nonzero()[0], batch["labels"].size]


@pytest.mark.parametrize(
    ("flow", "settings", "message"),
    [
        (tokenmill.pack, {"length": 50}, r"has a row of \d+ tokens.*max_length=50"),
        (tokenmill.pack, {"length": 200, "strategy": "concat"}, "would cut its rows"),
        (tokenmill.export, {"to": "megatron"}, "labels export would lose"),
    ],
)
def test_what_would_cut_or_lose_a_mask_is_refused(chats, derive, flow, settings, message):
    with pytest.raises(InputError, match=message):
        derive(flow, chats.data, **settings)


def test_a_run_stops_if_nothing_is_trained_and_warns_if_something_is_lost(run, chats, out):
    with pytest.raises(InputError, match="No record has a token to train on: 40"):
        run(chats.source, tokenizer=hub(SMOL), chat="messages", max_length=10)
    assert not (out / ".tokenmill/manifest.json").exists()
    columns = {"messages": [CHATS[0]["messages"], [user("Hi")]], "tools": [[WEATHER], None]}
    with pytest.warns(UserWarning, match="nothing to train|leaves out tools.*in 1 place") as caught:
        data = run(columns, tokenizer=hub(SMOL), chat="messages", overwrite=True)
    assert (len(caught), data.summary["skipped"]) == (2, {"nothing_to_train": 1})


def test_the_template_and_its_date_are_settings(run, chats, tmp_path, out):
    (path := tmp_path / "a.jinja").write_text(TEMPLATE)
    settings = {"tokenizer": hub(SMOL), "chat": "messages"}
    run(chats.source, chat_template=path, **settings)
    assert json.loads((out / ".tokenmill/tokenizer/tokenizer_config.json").read_text())["chat_template"] == TEMPLATE
    path = path.rename(tmp_path / "b.jinja")
    assert run(chats.source, chat_template=path, **settings).summary["partitions_reused"] == 1
    with pytest.raises(InputError, match="`chat_date`: was not given, now 2030-01-01"):
        run(chats.source, chat_template=path, chat_date="2030-01-01", **settings)
    path.write_text(TEMPLATE + "!")
    with pytest.raises(InputError, match="`chat_template`: was"):
        run(chats.source, chat_template=path, **settings)


def test_the_trained_tokens_are_shown(chats, run, tmp_path, capsys, monkeypatch):
    answer = trained(hub(SMOL), chats.rows[0])[0].replace("\n", "\\n")
    assert f"assistant\\n⟦{answer}⟧'" in cli("inspect", chats.path).stdout
    monkeypatch.setenv("FORCE_COLOR", "1")
    run(chats.source, tokenizer=hub(SMOL), chat="messages", dry_run=True, quiet=False)
    assert f"\x1b[32m{answer}\x1b[0m" in capsys.readouterr().err
    write_report(Folder(str(chats.path)), str(page := tmp_path / "report.html"))
    for html in (page.read_text(), chats.data._repr_html_()):
        assert "<mark>&lt;b&gt; one&lt;|im_end|&gt;\n</mark>" in html


def test_a_dry_run_and_inspect_say_what_became_of_each_column(run, tmp_path, out, capsys):
    thinking = [user("Hi"), assistant("A", reasoning="Hm")] * 2
    record = {"id": 1, "messages": thinking, "system": "Be brief.", "images": ["a.png"], "topic": "x", "tools": []}
    source = write_jsonl(tmp_path / "in.jsonl", [record])
    settings = {"tokenizer": byte_tokenizer(), "chat": "messages", "ignore": "images", "keep": "id"}
    fates = {"id": "read by --keep", "messages": "read by --chat", "system": "the system prompt"}
    fates |= {"images": "left out by --ignore", "topic": "metadata, not used", "tools": "the tools"}
    assert run(source, dry_run=True, quiet=False, **settings)["input_columns"] == fates
    dry_run = capsys.readouterr().err
    assert "the reasoning of 1 earlier or untrained turn" in dry_run
    assert run(source, **settings).summary["left_out_reasoning"] == 1
    assert json.loads(cli("inspect", out, "--json").stdout)["input_columns"] == fates
    for shown in (dry_run, cli("inspect", out).stdout):
        assert "  images    left out by --ignore\n" in shown
        assert "system\\nBe brief.<|im_end|>" in shown
        assert "⟦<think>Hm</think>A<|im_end|>\\n⟧" in shown


def test_an_output_that_keeps_missing_rows_can_take_ignore_as_a_remedy(run, tmp_path):
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", [CHATS[0] | {"images": ["a.png"] * n}]) for n in (0, 1)]
    settings = {"tokenizer": byte_tokenizer(), "chat": "messages", "keep_missing": True}
    run(paths[0], **settings)
    with pytest.raises(InputError, match='ignore="images"'):
        run(paths, **settings)
    paths[0].unlink()
    assert len(run(paths[1], ignore="images", **settings)) == 2
    with pytest.raises(InputError, match="`ignore`: was images, now images system"):
        run(paths[1], ignore=["images", "system"], **settings)
    with pytest.raises(InputError, match="`ignore`: was images, now not given"):
        run(paths[1], **settings)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (T5, {"target": "b"}),
        (GPT2, {"prompt": "text", "chosen": "b", "rejected": "text", "append_eos": True}),
        (BERT, {"words": "words", "word_labels": "tags", "emit": "offsets,word_ids", "pad_side": "left"}),
    ],
)
def test_each_kind_is_shuffled_loaded_and_described(run, derive, out, name, settings):
    columns = {
        "text": ["a b c", "d"],
        "b": [" e", " f g h i"],
        "words": [["x"], ["y", "z"]],
        "tags": [["A"], ["B", "A"]],
    }
    assert run(columns, tokenizer=hub(name), dry_run=True, **settings)["sample"]["first_rows"][0]["passages"]
    data = derive(tokenmill.shuffle, run(columns, tokenizer=hub(name), output=out / "data", **settings))
    [loaded], [expected] = tokenmill.load(data), tokenmill.stream(columns, tokenizer=hub(name), **settings)
    assert {key: sorted(cells.tolist()) for key, cells in loaded.items()} == {
        key: sorted(cells.tolist()) for key, cells in expected.items()
    }
    assert "<mark>" in data._repr_html_()
    with pytest.raises(InputError, match="labels pack would lose"):
        derive(tokenmill.pack, data, length=99)


def test_a_word_id_is_null_off_a_word(run):
    [row] = pq.read_table(run({"text": ["a b"]}, tokenizer=hub(BERT), emit="word_ids,offsets").files).to_pylist()
    assert (row["word_ids"], row["offset_mapping"]) == ([None, 0, 1, None], [[0, 0], [0, 1], [2, 3], [0, 0]])


def labelled(*labels):
    return [{"text": "w1", "label": label} for label in labels]


@pytest.mark.parametrize(
    "names", [("train.jsonl", "dev.jsonl"), ("Train/part_1.jsonl", "data/validation-0-of-1.jsonl")]
)
def test_splits_share_one_list_of_classes(run, tmp_path, out, names):
    for name, labels in zip(names, ("cb", "ac"), strict=True):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(path, labelled(*labels))
    assert run(tmp_path / "in", label="label", splits=True, dry_run=True)["rows"] == 4
    splits = run(tmp_path / "in", label="label", splits=True)
    assert {name: data["labels"] for name, data in splits.items()} == {"train": [2, 1], "validation": [0, 2]}
    assert tokenmill.open(out / "train").classes == splits["validation"].classes == ["a", "b", "c"]
    assert run(tmp_path / "in", label="label", splits=True)["train"].summary["partitions_reused"] == 1

    path.unlink()
    with pytest.raises(InputError, match="validation is a split of another run"):
        run(tmp_path / "in", label="label", splits=True)
    run(tmp_path / "in", label="label", splits=True, overwrite=True)
    assert [folder.name for folder in out.iterdir()] == ["train"]


def test_splits_do_not_go_inside_a_dataset_but_beside_an_empty_leftover_of_one(run, out):
    run(labelled("a"), output=out / "whole")
    with pytest.raises(InputError, match="is an output of its own"):
        run({"train": labelled("a")}, splits=True, output=out / "whole")
    (out / "emptied/.tokenmill").mkdir(parents=True)
    assert len(run({"train": labelled("a")}, splits=True, output=out / "emptied")["train"]) == 1


def test_splits_may_be_a_dict_and_classes_may_be_fixed(run):
    splits = run({"train": labelled("b"), "held-out": labelled("a")}, label="label", classes="c,b,a", splits=True)
    assert [read_rows(data)[0]["labels"] for data in splits.values()] == [1, 2]
    assert splits["train"].classes == ["c", "b", "a"]


@pytest.mark.parametrize(("name", "cause"), [("contest.jsonl", "does not name"), ("training/test.jsonl", "names both")])
def test_a_file_whose_split_is_not_clear_is_refused(run, tmp_path, name, cause):
    folder = tmp_path / "dev" / "in"
    (folder / name).parent.mkdir(parents=True)
    write_jsonl(folder / name, labelled("a"))
    with pytest.raises(InputError, match=f"{name} {cause}"):
        run(folder, splits=True)


def test_a_job_packs_the_train_split_of_chats_and_reruns(client, tmp_path, out):
    (tmp_path / "in").mkdir()
    for name in ("train", "test"):
        write_jsonl(tmp_path / f"in/{name}.jsonl", CHATS)
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    hub(SMOL).save_pretrained(tmp_path / "tok")
    first = {"input": f"{tmp_path}/in", "tokenizer": f"{tmp_path}/tok", "output": f"{out}/ids", "splits": True}
    steps = [
        {"tokenize": first | {"chat": "messages", "chat-template": "chat.jinja"}},
        {"pack": {"length": 200, "output": f"{out}/packed"}},
    ]
    (job := tmp_path / "job.yaml").write_text(json.dumps({"steps": steps}))
    assert [tokenmill.run(job, client=client, quiet=True)["partitions_reused"] for _ in range(2)] == [0, 3]
    assert tokenmill.open(out / "packed").summary["records"] == len(CHATS)
