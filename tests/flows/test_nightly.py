"""examples/nightly.yaml: a rerun works on the new files, gives a fresh run's bytes, and a loader follows it."""

import random
import re
from pathlib import Path

import pytest
from support import WORDS, files_under, shard_bytes, write_jsonl

import tokenmill
from tokenmill import InputError

EXAMPLES = Path(__file__).parents[2] / "examples"
NIGHTLY = (EXAMPLES / "nightly.yaml").read_text()
FOLDERS = ("text", "unique", "splits/train", "splits/validation", "documents", "packed")

pytestmark = pytest.mark.filterwarnings("ignore:.*has no rows")


def text(seed):
    return " ".join(random.Random(seed).choices(WORDS, k=200))


@pytest.fixture
def night(tmp_path, client, words_json, monkeypatch):
    """Adds a file with the texts of some seeds, and runs the job. Returns its steps by their commands."""
    (tmp_path / "in").mkdir()
    monkeypatch.setenv("DATA", str(tmp_path / "in"))
    monkeypatch.setenv("TOKENIZER", str(words_json))

    def run(out="out", **days):
        for name, seeds in days.items():
            write_jsonl(tmp_path / f"in/{name}.jsonl", [{"text": f"{text(seed)} w{ord(name) - 96}"} for seed in seeds])
        monkeypatch.setenv("OUT", str(tmp_path / out))
        summary = tokenmill.run(EXAMPLES / "nightly.yaml", client=client, quiet=True)
        return {step["command"]: step for step in summary["steps"]}

    return run


def data_in(folder):
    names = ("part-", ".tokenmill/parts/", ".tokenmill/duplicates")
    files = ((name, path, data) for name in FOLDERS for path, data in files_under(folder / name).items())
    return {(name, path): data for name, path, data in files if path.startswith(names)}


@pytest.mark.parametrize("name", ["a", "d", "z"])
def test_a_new_file_is_all_that_is_hashed_wherever_it_sorts(night, tmp_path, name):
    night(b=range(40), c=range(35, 80), e=range(80, 120))
    hashes = {path: path.stat().st_ino for path in tmp_path.glob("out/unique/.tokenmill/parts/*.heads")}
    steps = night(**{name: range(110, 160)})
    assert steps["dedup"]["skipped"] == {"duplicate": 15}
    assert ({path: path.stat().st_ino for path in hashes}, len(hashes)) == (hashes, 3)
    night("fresh")
    assert data_in(tmp_path / "out") == data_in(tmp_path / "fresh")
    if name == "z":  # `split` has two partitions for it, and `pack` fills up its last row
        redone = {command: step["partitions"] - step["partitions_reused"] for command, step in steps.items()}
        assert redone == {"clean": 1, "dedup": 1, "split": 2, "tokenize": 1, "pack": 2}


def test_a_loader_goes_on_over_the_next_nights_rows(night, tmp_path, caplog):
    night(a=range(100), b=range(100, 200), c=range(200, 300))
    loader = tokenmill.load(tmp_path / "out/packed", batch_size=1, shuffle=True)
    batches = iter(loader)
    seen, state = [next(batches)["input_ids"].tobytes() for _ in range(25)], loader.state_dict()
    night(d=range(300, 400))
    assert next(batches)["input_ids"].size  # the running one stays on its version

    loader = tokenmill.load(tmp_path / "out/packed", batch_size=1, shuffle=True)
    loader.load_state_dict(state, data="current")
    may_repeat = int(re.search(r"Up to (\d+) rows", caplog.text)[1])
    later = [batch["input_ids"].tobytes() for batch in loader]
    whole = {batch["input_ids"].tobytes() for batch in tokenmill.load(tmp_path / "out/packed", batch_size=1)}
    assert whole <= {*seen, *later}
    assert len({*seen} & {*later}) <= may_repeat <= 10  # the rows of the shard that was the last


def test_a_dry_run_names_the_steps_that_redo_everything(night, tmp_path, numbered, capsys):
    night(a=range(3))
    assert tokenmill.run(EXAMPLES / "nightly.yaml", dry_run=True)["redone_in_full"] == []
    (job := tmp_path / "job.yaml").write_text(
        f"steps: [dedup: {{input: {numbered.data}, output: {tmp_path}/a}}, shuffle: {{output: {tmp_path}/b}}]"
    )
    [sentence] = tokenmill.run(job, dry_run=True)["redone_in_full"]
    assert sentence.startswith("Step 2: shuffle writes every row again")
    assert sentence in capsys.readouterr().err
    tokenmill.shuffle(numbered.data, output=tmp_path / "c", dry_run=True)
    assert "shuffle writes every row again" in capsys.readouterr().err


def test_keep_missing_for_the_whole_job_is_refused_at_once_and_its_remedy_works(night, tmp_path, client):
    night(a=range(40), b=range(40, 80))
    packed = shard_bytes(tmp_path / "out/packed")
    (tmp_path / "in/a.jsonl").unlink()
    with pytest.raises(InputError, match=r"step 4 .* only in the `clean` step"):
        tokenmill.run(EXAMPLES / "nightly.yaml", keep_missing=True, dry_run=True)
    (job := tmp_path / "job.yaml").write_text(NIGHTLY.replace("clean: {", "clean: {keep-missing: true, "))
    assert tokenmill.run(job, client=client, quiet=True)["steps"][0]["missing_inputs"] == 1
    assert shard_bytes(tmp_path / "out/packed") == packed


def test_a_changed_setting_of_a_later_step_is_found_before_any_step_runs(night, tmp_path):
    night(a=range(3))
    (job := tmp_path / "job.yaml").write_text(NIGHTLY.replace("eos: true", "eos: false"))
    with pytest.raises(InputError, match="step 4 .* other settings"):
        tokenmill.run(job, dry_run=True)


@pytest.mark.filterwarnings("ignore:.*could not be filled")
def test_a_tokenizer_that_is_trained_on_the_text_may_change_its_size(night, tmp_path, client):
    night(a=range(3))
    for size in (270, 280):
        (job := tmp_path / "job.yaml").write_text(
            f"steps: [clean: {{input: {tmp_path}/in, output: {tmp_path}/text}}, "
            f"train: {{vocab-size: {size}, output: {tmp_path}/tok}}]"
        )
        assert tokenmill.run(job, client=client, quiet=True)["steps"][1]["vocab_size"] == size
