"""The examples in the manual and in the docstrings.

The tutorial runs just as it is written. The others run in this process and on the shared cluster, which saves each
call the five seconds that it takes to start.
"""

import doctest
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pages import PAGES, ROOT, blocks_of, write_inputs
from support import GPT2

import tokenmill
from tokenmill import execute, job
from tokenmill.cli import cli
from tokenmill.feed.from_dataset import DatasetLoader
from tokenmill.feed.from_mixture import MixtureLoader
from tokenmill.feed.loader import Loader

# So little text fills no large vocabulary.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

TUTORIAL = ROOT / "docs/tutorial.md"
DOCUMENTED = [
    *(getattr(tokenmill, name) for name in tokenmill.__all__ if name.islower()),
    tokenmill.Dataset,
    tokenmill.Encoder,
    Loader,
    DatasetLoader,
    MixtureLoader,
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, client):
    write_inputs(folder := tmp_path_factory.mktemp("inputs"))
    settings = {"tokenizer": GPT2, "append_eos": True, "keep": "id", "client": client}
    tokenmill.tokenize(folder / "corpus", output=folder / "out", **settings)
    return folder


@pytest.fixture
def workplace(inputs, tmp_path, client, monkeypatch):
    real = execute.open_runner

    def on_the_shared_cluster(run, _, **options):
        return real(run.model_copy(update={"workers": None, "worker_memory": None}), client, **options)

    for module in (execute, job):
        monkeypatch.setattr(module, "open_runner", on_the_shared_cluster)
    monkeypatch.setattr("tokenmill.flows.planning.tokenizer.run_in_child", lambda why, scratch, run, say: run.args[0]())
    monkeypatch.setattr("tokenmill.flows.planning.tokenizer.send_to_parent", lambda news: None)
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))


def run_commands(code):
    for line in filter(None, code.replace("\\\n", " ").splitlines()):
        words = shlex.split(line.partition(" > ")[0], comments=True)
        if words[0] != "tokenmill":
            subprocess.run(["bash", "-ec", line], check=True)
            continue
        try:
            cli.main(words[1:], standalone_mode=False)
        except SystemExit as end:
            if end.code:
                raise


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL], ids=lambda page: page.name)
def test_a_pages_examples_run_and_print_what_it_shows(page, capsys):
    namespace = {"__name__": "__main__"}
    for block in blocks_of(page):
        capsys.readouterr()
        if block.file:
            Path(block.file).write_text(block.code)
        elif block.language == "sh":
            run_commands(block.code)
        else:
            exec(compile(block.code, page.name, "exec"), namespace)
            assert block.output in (None, capsys.readouterr().out)


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("thing", DOCUMENTED, ids=lambda thing: thing.__name__)
def test_a_public_name_has_an_example_that_runs(thing):
    import sqlite3

    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(thing, globs={"tokenmill": tokenmill, "sqlite3": sqlite3}):
        runner.run(test)
    assert (runner.failures, runner.tries > 0) == (0, True)


@pytest.mark.services
def test_the_tutorial_ends_with_a_falling_loss(tmp_path):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for block in blocks_of(TUTORIAL):
        if block.file:
            (tmp_path / block.file).write_text(block.code)
        else:
            shown = subprocess.check_output(["bash", "-ec", block.code], cwd=tmp_path, env=env, text=True)
    losses = list(map(float, re.findall(r"loss (\S+)", shown)))
    assert losses[0] == pytest.approx(7.6, abs=0.15)
    assert min(losses) < 6.5


@pytest.fixture
def extended(tmp_path):
    """The environment for a copy of the source that has each module and each line of the architecture page."""
    for name in ("tokenmill", "flows", "tasks"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    places = {
        "longer.py": ("flows/commands", "flows/commands/__init__.py", "COMMANDS"),
        "pairs.py": ("tasks/sources/formats", "tasks/config/formats.py", "FORMATS"),
        "shout.py": ("tasks/render", "tasks/config/renderers.py", "RENDERERS"),
    }
    for block in blocks_of(ROOT / "docs/architecture.md"):
        folder, file, table = places[block.file]
        (tmp_path / folder / block.file).write_text(block.code)
        text = (tmp_path / file).read_text()
        (tmp_path / file).write_text(text.replace(f"{table} = {{\n", f"{table} = {{\n{block.output}"))
    return os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT / 'tests'}"}


def test_the_architecture_pages_command_takes_one_module_and_one_line(tmp_path, extended, inputs):
    def command(*words):
        line = [sys.executable, "-m", "tokenmill", *words, "--json", "--workers", "1"]
        return json.loads(subprocess.check_output(line, cwd=tmp_path, env=extended))

    rows = [list(row["input_ids"]) for row in tokenmill.open(inputs / "out")]
    than = sorted(map(len, rows))[len(rows) // 2]
    first = command("longer", str(inputs / "out"), "--output", "long", "--than", "0")
    assert first["rows"] == len(rows)

    step = f"input: {inputs / 'out'}, output: long, than: {than}"
    (tmp_path / "job.yaml").write_text(f"steps:\n  - longer: {{{step}}}\n")
    replaced, again = command("run", "job.yaml", "--overwrite"), command("run", "job.yaml")
    kept = [list(row["input_ids"]) for row in tokenmill.open(tmp_path / "long")]
    assert kept == [row for row in rows if len(row) > than]
    assert (replaced["records"], replaced["skipped"]) == (len(rows), {"short": len(rows) - len(kept)})
    assert (replaced["partitions_reused"], again["partitions_reused"]) == (0, again["partitions"])


def test_the_architecture_pages_source_and_renderer_each_take_one_module_and_one_line(tmp_path, extended):
    (tmp_path / "in.pairs").write_text("a=one\nb=two\n")
    program = """
from support import read
found = read("in.pairs", shout="text", keep="key", partition_size=4)
print(found.texts, found.kept("key"), len(found.partitions))
"""
    shown = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=extended, text=True)
    assert shown == "['ONE', 'TWO'] ['a', 'b'] 2\n"
