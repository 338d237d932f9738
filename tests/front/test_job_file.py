"""What is refused before any step of a job is looked at."""

import json

import pytest

import tokenmill
from tokenmill import InputError
from tokenmill.job_file import read_job


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "link").symlink_to("in")

    def job(text):
        (tmp_path / "job.yaml").write_text(text)
        return read_job("job.yaml", {})

    return job


def two_steps(first_output, second_output, source="in"):
    first = {"tokenize": {"input": source, "tokenizer": "t", "output": first_output}}
    return json.dumps({"steps": [first, {"shuffle": {"output": second_output}}]})


@pytest.mark.parametrize(
    "text", ["[" * 3000, "steps: " + "[" * 100 + "]" * 100, "memory: &a [*a]\nsteps: [1]"], ids=len
)
def test_endless_nesting(job, text):
    with pytest.raises(InputError, match="job.yaml.*(nested over 30 deep|recursive)"):
        job(text)


@pytest.mark.parametrize(
    ("first", "second"), [("in/a", "link/a/"), ("s3://bkt/a", "s3a://bkt//a/b"), ("in/a/b", "x/../link/a")]
)
def test_outputs_overlap_under_any_name(job, first, second):
    with pytest.raises(InputError, match="step 2.*An earlier step writes"):
        job(two_steps(first, second, source="corpus"))


def test_a_step_does_not_replace_an_earlier_ones_input(job):
    with pytest.raises(InputError, match="step 2.*An earlier step reads in"):
        job(two_steps("ids", "link"))


def test_a_rerun_does_not_read_a_later_steps_output(client, words_json, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "a.txt").write_text("w1\n")
    (path := tmp_path / "job.yaml").write_text(
        f"steps:\n- tokenize: {{input: {corpus}, tokenizer: {words_json}, keep: text, output: {corpus}/ids}}\n"
        f"- shuffle: {{output: {corpus}/shuffled}}\n"
    )
    assert [tokenmill.run(path, client=client, quiet=True)["rows"] for _ in range(2)] == [1, 1]


@pytest.mark.parametrize("paths", [("a\0", "b"), ("a", "b", "in\0")])
def test_a_nul_in_a_path(job, paths):
    with pytest.raises(InputError, match="step 1.*cannot hold the character"):
        job(two_steps(*paths))


def test_another_librarys_key_names_ours(job):
    with pytest.raises(InputError, match="no key 'truncation'.*max_length"):
        job("steps:\n- tokenize: {truncation: true}")
