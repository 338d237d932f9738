"""Job files, and the examples on small data."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import BERT, GPT2, PROSE, cli, flat, hub, read_rows, write_pretraining_sources
from tokenizers import Tokenizer

import tokenmill
from tokenmill import InputError
from tokenmill.job_file import read_job

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture
def data(tmp_path, out, monkeypatch):
    (tmp_path / "texts").mkdir()
    for number, text in enumerate(PROSE):
        (tmp_path / f"texts/{number:02d}.txt").write_text(text) if number < 40 else None
    monkeypatch.chdir(ROOT)
    for name, value in {"DATA": tmp_path, "OUT": out}.items():
        monkeypatch.setenv(name, str(value))
    return tmp_path


@pytest.fixture
def job(client, data):
    def job(text, **settings):
        (data / "job.yaml").write_text(text)
        return tokenmill.run(data / "job.yaml", client=client, quiet=True, **settings)

    return job


def test_three_columns(client, data, out):
    (data / "qa.csv").write_text("q,a1,a2\nWhy?,Because.,So\n")
    tokenmill.run("examples/three_columns.yaml", client=client)
    [row] = read_rows(tokenmill.open(out / "qa"))
    assert row["a1_input_ids"] == hub(BERT)("Because.", max_length=64, padding="max_length")["input_ids"]


def test_train_multilingual(client, data, out):
    with pytest.warns(UserWarning, match="could not be filled"):
        tokenmill.run("examples/train_multilingual.yaml", client=client)
    trained = Tokenizer.from_file(str(out / "tokenizer/tokenizer.json"))
    assert (trained.token_to_id("[MASK]"), trained.decode(trained.encode("The ﬁrst 中").ids)) == (4, "the first 中")


def test_sqlite_windows(client, data, out):
    with closing(sqlite3.connect(data / "docs.sqlite")) as db, db:
        db.execute("CREATE TABLE documents AS SELECT NULL AS title, ? AS text", [text := max(PROSE, key=len)])
    tokenmill.run("examples/sqlite_windows.yaml", client=client)
    assert (
        flat(row["labels"] for row in read_rows(tokenmill.open(out / "windows"))) == hub(GPT2)(f" {text}")["input_ids"]
    )


@pytest.mark.filterwarnings("ignore:.*has no rows", "ignore:.*(filtered|too_short)")
def test_pretraining_filters_deduplicates_and_mixes_three_sources(client, data, out):
    write_pretraining_sources(data)
    steps = tokenmill.run("examples/pretraining.yaml", client=client, quiet=True)["steps"]
    assert [step["command"] for step in steps] == [*["clean", "dedup", "split", "tokenize", "pack"] * 3, "mix"]
    assert [step["left"] for step in steps[0]["funnel"]] == [12, 11, 10, 10, 10, 9]
    assert [step["skipped"] for step in steps[5:15:5]] == [{}, {"filtered": 1}]
    assert [(step["rows"], step["skipped"]) for step in steps[1::5]] == [(n, {"duplicate": 1}) for n in (8, 3, 4)]
    assert set(tokenmill.open(out / "mixture")[:]["_dataset"]) == {"web", "books", "code"}
    assert next(iter(tokenmill.load(out / "mixture", batch_size=2)))["input_ids"].shape == (2, 2048)
    again = tokenmill.run("examples/pretraining.yaml", client=client, quiet=True)
    assert again["partitions_reused"] == again["partitions"]


def test_a_job_that_trains_runs_on_one_cluster_and_again_when_its_corpus_grows(client, data, out):
    (file := data / "job.yaml").write_text("""
steps:
  - train: {input: "${DATA}/texts", split-by: file, vocab-size: 1000, output: "${OUT}/tokenizer"}
  - tokenize: {input: "${DATA}/texts", split-by: file, append-eos: true, output: "${OUT}/documents"}
  - split: {fraction: {validation: 0.1}, output: "${OUT}/splits"}
  - pack: {length: 2048, output: "${OUT}/packed"}
  - shuffle: {output: "${OUT}/shuffled"}
""")
    done = cli("run", file, "--json", "--dashboard", "off", "--memory", "3GB", check=True)
    steps = json.loads(done.stdout)["steps"]
    assert steps[4]["tokens"] == steps[2]["splits"]["train"]["tokens"] < steps[1]["tokens"]
    assert done.stderr.count("under a memory ceiling") == 1

    again = tokenmill.run(file, client=client, quiet=True)
    assert again["partitions_reused"] == again["partitions"]
    (data / "texts/new.txt").write_text("zebra " * 1000)
    steps = tokenmill.run(file, client=client, quiet=True)["steps"]
    assert [step["partitions_reused"] for step in steps[:2]] == [40, 0]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("dedup: {output: OUT/x}", "packed already. Deduplicate before you pack"),
        ("dedup: {input: OUT/ids, against: OUT/nowhere, output: OUT/x}", "nowhere is not a tokenmill dataset"),
        ("dedup: {input: OUT/ids, against: [OUT/packed], output: OUT/x}", "packed already"),
        ("mix: {output: OUT/x}", "mix needs the key 'input'"),
        ("mix: {input: [OUT/ids, OUT/packed], share: {idz: 0.5}, output: OUT/x}", "Did you mean 'ids'"),
        ("mix: {input: {a: OUT/ids, b: OUT/nowhere}, output: OUT/x}", "nowhere is not a tokenmill dataset"),
        (
            "mix: {input: {a: OUT/ids, b: OUT/packed}, output: OUT/x}\n  - pack: {length: 8, output: OUT/y}",
            "packed already",
        ),
    ],
)
def test_a_wrong_dedup_or_mix_is_refused_before_the_first_step(job, words_json, out, step, message):
    text = f"""
steps:
  - tokenize: {{input: "${{DATA}}/texts", tokenizer: {words_json}, output: OUT/ids}}
  - pack: {{length: 64, output: OUT/packed}}
  - {step}
"""
    with pytest.raises(InputError, match=f"step [34].*{message}"):
        job(text.replace("OUT", str(out)))
    assert not out.exists()


def test_a_rerun_redoes_only_what_new_input_needs(job, data, words_json):
    text = f"""
steps:
  - tokenize: {{input: "${{DATA}}/texts/0*", tokenizer: {words_json}, append_eos: true, output: "${{OUT}}/ids"}}
  - pack: {{length: 64, output: "${{OUT}}/packed"}}
  - export: {{to: datatrove, output: "${{OUT}}/export"}}
"""
    redone = 2 if job(text)["steps"][0]["tokens"] % 64 else 1  # the new shard, and the one whose last row was short
    (data / "texts/0a.txt").write_text("w1 " * 200)
    assert [step["partitions"] - step["partitions_reused"] for step in job(text)["steps"]] == [1, redone, redone]


FIRST = (
    "steps:\n  - tokenize:\n      input: ${DATA}/texts\n      tokenizer: ${DATA}/words.json\n      output: ${OUT}/a\n"
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs `steps:`"),
        ("memroy: 1GB\n" + FIRST, "'memroy' is no setting of the whole job. Did you mean 'memory'"),
        (FIRST + "      text: {title} {text}\n", "line 6: .* needs quotes"),
        (FIRST + "      output: b\n", "line 6: 'output' is given twice"),
        (FIRST + "      memory: 1GB\n", "Move it to the top"),
        (FIRST + "  - pak: {}\n", r"step 2 \(line 6\): There is no step 'pak'"),
        (FIRST + "  - pack:\n    length: 8\n", "indented under it"),
        (FIRST + "  - pack: {lenght: 8}\n", "Did you mean 'length'"),
        (FIRST + "  - pack: {length: 8}\n", "needs the key 'output'"),
        (FIRST + "  - pack: {length: 0, output: '${OUT}/b'}\n", "length='0'"),
        (FIRST + "  - shuffle: {output: '${OUT}/a'}\n", "An earlier step writes"),
        (FIRST + "  - shuffle: {output: '${OUT}/a/b'}\n", "An earlier step writes"),
        (
            FIRST + "  - pack: {length: 8, output: '${OUT}/b'}\n  - pack: {length: 4, output: '${OUT}/c'}\n",
            "packed already",
        ),
        (FIRST + "  - shuffle: {output: '${NO_SUCH_VARIABLE}'}\n", "NO_SUCH_VARIABLE is not set"),
        (FIRST + "  - shuffle: {input: '${OUT}/typo', output: '${OUT}/b'}\n", "typo is not a tokenmill dataset"),
        (FIRST + "  - split: {fraction: {a: 2}, output: '${OUT}/b'}\n", "add up to 2"),
        (FIRST + "      pad: true\n      max-length: 8\n  - pack: {length: 8, output: '${OUT}/b'}\n", "no padded data"),
        (FIRST + "  - train: {input: '${DATA}/texts', text: body, vocab-size: 9, output: '${OUT}/b'}\n", "no column"),
        (FIRST + "  - tokenize: {input: '${DATA}/texts', tokenizer: ./no.json, output: '${OUT}/b'}\n", "no such file"),
    ],
)
def test_the_whole_file_is_checked_before_any_work(job, out, words_json, text, message):
    with pytest.raises(InputError, match=message):
        job(text)
    assert not out.exists()


def test_a_variable_is_never_taken_for_yaml_and_a_dry_run_writes_nothing(job, out, words_json, monkeypatch):
    monkeypatch.setenv("OUT", str(odd := out / "a: [b] #c"))
    assert job(FIRST, dry_run=True)["dry_run"]
    assert not out.exists()
    assert job(FIRST)["output"] == f"{odd}/a"


def test_values_stay_as_they_are_written(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        "dashboard: off\nsteps: [{train: {input: a, output: 1.10, weight: {no: 3}}}]"
    )
    [step] = read_job(str(path), {"max_bad_records": 0}).steps
    assert (step.output, step.settings.recorded()["weight"]) == ("1.10", [["no", 3]])
    assert (step.settings.run.max_bad_records, step.settings.run.dashboard) == (0, "off")


def test_a_job_that_trains_does_not_replace_a_dataset_of_another_tokenizer(job, run, data, out):
    run(data / "texts", output=out / "ids")
    with pytest.raises(InputError, match="step 2 .* other settings"):
        job(
            "steps:\n  - train: {input: '${DATA}/texts', vocab-size: 300, output: '${OUT}/tok'}\n"
            "  - tokenize: {input: '${DATA}/texts', output: '${OUT}/ids'}\n"
        )
