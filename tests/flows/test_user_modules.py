"""The modules and files that a user's function needs: a rerun compares them, and the workers get them."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from support import cli, word_tokenizer, write_jsonl
from tokenizers import Tokenizer

import tokenmill
from tokenmill import InputError
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.user_code import bundle

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[1] / "stored/1"
CLEAN = "def clean(batch):\n    {}\n    return {{'text': [WORD for _ in batch['text']]}}\n"
WORD = "WORD = 'w1'\n"
# For each: what --map names, and the files. The last one is edited.
LAYOUTS = {
    "beside it": ("clean.py", {"clean.py": "from helpers import WORD\n" + CLEAN.format(""), "helpers.py": WORD}),
    "inside the function": ("clean.py", {"clean.py": CLEAN.format("from helpers import WORD"), "helpers.py": WORD}),
    "three deep, in a circle": (
        "clean",
        {
            "clean.py": CLEAN.format("import a; WORD = a.word()"),
            "a.py": "import clean\ndef word():\n    import lib.b as b\n    return b.WORD\n",
            "lib/__init__.py": "",
            "lib/b.py": "from .deep.c import *\n",
            "lib/deep/c.py": WORD,
        },
    ),
    "under a name like site-packages": (
        "work-packages/clean.py",
        {"work-packages/clean.py": CLEAN.format("from helpers import WORD"), "work-packages/helpers.py": WORD},
    ),
    "a package's own module": (
        "pkg.steps.clean",
        {
            "pkg/steps/clean.py": "from .. import WORD\n" + CLEAN.format(""),
            "pkg/steps/__init__.py": "",
            "pkg/__init__.py": WORD,
        },
    ),
    "a file in a package": (
        "pkg/clean.py",
        {
            "pkg/clean.py": CLEAN.format("from . import words; WORD = words.WORD"),
            "pkg/__init__.py": "",
            "pkg/words.py": WORD,
        },
    ),
    "by import_module": (
        "code/tokenize.py",
        {
            "code/tokenize.py": "import importlib\n" + CLEAN.format("WORD = importlib.import_module('helpers').WORD"),
            "code/helpers.py": WORD,
        },
    ),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Write files into the working folder."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)

    def write(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
            os.utime(folder / name, (10**9, 10**9))  # an edit then looks like none to Python's cache of bytecode
        return folder

    before = set(sys.modules)
    yield write
    for name in sys.modules.keys() - before:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(folder)):
            del sys.modules[name]


@pytest.fixture
def ids(run, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "w0"}] * 40)
    return lambda **settings: {row[0] for row in run(source, partition_size=100, **settings)["input_ids"]}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edited_module_is_noticed_and_a_cluster_that_stays_up_runs_it(project, ids, out, layout):
    place, files = LAYOUTS[layout]
    ids, edited = partial(ids, map=f"{place}:clean"), list(files)[-1]
    project(files)
    assert ids() == {5}
    project({edited: f"# A comment.\n{WORD}"})
    assert ids() == {5}
    assert tokenmill.open(out).summary["partitions_reused"] == tokenmill.open(out).summary["partitions"]
    project({edited: WORD.replace("w1", "w2")})
    with pytest.raises(InputError, match="other settings:\n  the modules that `map` imports: was"):
        ids()
    assert ids(overwrite=True) == {6}


@pytest.mark.parametrize(
    "script",
    [
        "import helpers\n" + CLEAN.format("WORD = helpers.word()"),
        "from helpers import word\n" + CLEAN.format("WORD = word()"),
        "from helpers import Words\nwords = Words()\n" + CLEAN.format("WORD = words.word()"),
        CLEAN.format("from helpers import word; WORD = word()"),
    ],
)
def test_so_is_a_module_that_a_function_object_uses(project, ids, monkeypatch, script):
    helpers = "def word():\n    import inner\n    return inner.WORD\nclass Words:\n    word = staticmethod(word)\n"
    monkeypatch.syspath_prepend(project({"my_script.py": script, "helpers.py": helpers, "inner.py": WORD}))
    ids = partial(ids, map=importlib.import_module("my_script").clean)
    assert ids() == {5}
    project({"my_script.py": f"{script}print('The rest of a script does not count.')\n"})
    assert ids() == {5}
    project({"inner.py": WORD.replace("w1", "w2")})
    with pytest.raises(InputError, match="the modules that `map` imports"):
        ids()
    assert ids(overwrite=True) == {6}


SETTING_SCRIPT = """
import sys, config, tokenmill

config.WORD, config.OPTIONS["repeat"] = sys.argv[1], 2
clean = lambda batch: {"text": [config.spell() for _ in batch["text"]]}
settings = {"map": clean, "tokenizer": sys.argv[2], "output": "out", "scheduler": sys.argv[3], "quiet": True}
print(tokenmill.tokenize({"text": ["w0"]}, **settings)["input_ids"])
"""


def test_a_constant_that_the_script_has_set_in_a_module_is_sent_and_compared(project, client, words_json):
    config = "WORD: str = 'w1'\nOPTIONS = {'repeat': 1}\nspell = lambda: ' '.join([WORD] * OPTIONS['repeat'])"
    project({"config.py": config, "script.py": SETTING_SCRIPT})
    time.sleep(1.1)  # the system gives the start of a process to within a second
    words = ([sys.executable, "script.py", word, words_json, client.scheduler.address] for word in ("w2", "w3"))
    first, second = (subprocess.run(one, capture_output=True, text=True, check=False) for one in words)
    assert first.stdout == "[[6, 6]]\n", first.stderr
    assert "the modules that `map` imports" in second.stderr


def test_a_cluster_that_stays_up_loads_the_function_anew_for_each_run(project, ids):
    folder = project({"word.txt": "w1"})
    project({"clean.py": f"WORD = open('{folder}/word.txt').read()\n" + CLEAN.format("")})
    assert ids(map="clean.py:clean") == {5}
    project({"word.txt": "w2"})
    assert ids(map="clean.py:clean", overwrite=True) == {6}


def test_a_stream_runs_the_new_module_and_leaves_the_callers_own_alone(project, monkeypatch):
    monkeypatch.syspath_prepend(project(LAYOUTS["beside it"][1]))
    mine, path = importlib.import_module("helpers"), list(sys.path)
    for word, wanted in (("w2", 6), ("w3", 7)):
        project({"helpers.py": WORD.replace("w1", word)})
        [row] = tokenmill.stream({"text": ["w0"]}, tokenizer=word_tokenizer(), map="clean.py:clean", batch_size=None)
        assert row["input_ids"].tolist() == [wanted]
    assert (sys.modules["helpers"], mine.WORD, sys.path) == (mine, "w1", path)


def test_two_functions_may_each_have_their_own_helpers(project, ids):
    append = (
        "from helpers import WORD\ndef clean(batch):\n    return {'text': [WORD + text[1:] for text in batch['text']]}"
    )
    project({"a/clean.py": append, "a/helpers.py": "WORD = 'w1'", "b/clean.py": append, "b/helpers.py": "WORD = 'w'"})
    assert ids(map=["a/clean.py:clean", "b/clean.py:clean"]) == {14}


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("import importlib; WORD = importlib.import_module('help' + 'ers'.lower()).WORD", "helpers.py"),
        ("import sys; sys.path.insert(0, __file__[:-8] + 'lib'); from helpers import WORD", "lib/helpers.py"),
        ("import pkgutil; WORD = pkgutil.resolve_name('helpers').WORD", "helpers.py"),
        ("import runpy; WORD = runpy.run_path(__file__[:-8] + 'helpers.py')['WORD']", "helpers.py"),
    ],
)
def test_an_import_that_cannot_be_followed_has_to_be_declared(project, ids, line, file):
    project({"clean.py": CLEAN.format(line), file: WORD})
    with pytest.raises(InputError, match=f"imports 'helpers' .* Pass map_depends=.*project/{file}|through run_path"):
        ids(map="clean.py:clean")
    assert ids(map="clean.py:clean", map_depends=file) == {5}
    project({file: WORD.replace("w1", "w2")})
    assert ids(map="clean.py:clean", map_depends=file, overwrite=True) == {6}
    project({file: WORD.replace("w1", "w3")})
    assert ids(map="clean.py:clean", map_version="3", overwrite=True) == {7}


READS = {
    "from the working folder": CLEAN.format("WORD = open('data/word.txt').read()"),
    "beside its file": "from pathlib import Path\nWORD = (Path(__file__).parent / 'data/word.txt').read_text()\n"
    + CLEAN.format(""),
}


@pytest.mark.parametrize("how", READS)
def test_a_file_that_it_depends_on_is_compared(project, ids, how):
    ids = partial(ids, map="clean.py:clean", map_depends=[Path("data/word.txt"), "other.txt"])
    project({"clean.py": READS[how], "data/word.txt": "w1", "other.txt": ""})
    assert ids() == {5}
    project({"data/word.txt": "w2"})
    with pytest.raises(InputError, match=r"`map_depends`: was word.txt \(\w+\), other.txt .*, now word.txt"):
        ids()
    assert ids(overwrite=True) == {6}


@pytest.mark.parametrize("how", READS)
def test_workers_need_no_copy_of_the_modules_or_the_files(project, client, tmp_path, how):
    files = {"clean.py": "from lib.inner import clean", "lib/inner.py": READS[how].replace(".parent", ".parents[1]")}
    folder = project(files | {"data/word.txt": "w1"})
    [function] = Settings.parse({"map": "clean.py:clean", "map_depends": "data/word.txt"}).transform.functions
    os.chdir(tmp_path)
    shutil.rmtree(folder)
    before = client.run(os.getcwd)
    assert client.submit(function, {"text": ["w0"]}).result() == {"text": ["w1"]}
    assert client.run(os.getcwd) == before


def test_a_file_too_large_to_send_is_read_in_place_or_missed_aloud(project, ids, client, monkeypatch):
    monkeypatch.setattr(bundle, "SENT_BYTES", 1000)
    folder = project({"clean.py": READS["from the working folder"], "data/word.txt": "w1".ljust(2000)})
    settings = {"map": "clean.py:clean", "map_depends": "data/word.txt"}
    assert ids(**settings) == {5}
    [function] = Settings.parse(settings | {"map_version": "elsewhere"}).transform.functions
    shutil.rmtree(folder / "data")
    with pytest.raises(InputError, match="A worker lacks .*word.txt.* shared disk"):
        client.submit(function, {"text": ["w0"]}).result()


def test_a_file_that_changes_during_the_run_stops_it(project, ids):
    project({"clean.py": CLEAN.format("WORD = 'w1'; open('word.txt', 'a').write('x')"), "word.txt": ""})
    with pytest.raises(InputError, match="word.txt, which a `map` function uses, has changed since the run began"):
        ids(map="clean.py:clean", map_depends="word.txt")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"map": dict, "map_depends": "missing.txt"}, "missing.txt cannot be read"),
        ({"map": dict, "map_depends": "."}, "Is a directory"),
        ({"map_depends": __file__}, "Add `map`"),
    ],
)
def test_a_wrong_dependency_is_refused(settings, message):
    with pytest.raises(InputError, match=f"map_depends=.*{message}"):
        Settings.parse(settings)


def test_it_is_a_flag_and_a_key_of_a_job_file(project, client, words_json, lines_file, out):
    step = {"input": str(lines_file), "tokenizer": str(words_json), "output": str(out)}
    step |= {"map": "clean.py:clean", "map-depends": ["data/word.txt"]}
    job = json.dumps({"steps": [{"tokenize": step}]})
    project({"job/clean.py": READS["beside its file"], "job/data/word.txt": "w1", "job/job.yaml": job})
    tokenmill.run("job/job.yaml", client=client, quiet=True)
    assert tokenmill.open(out)[0]["input_ids"] == [5]
    flags = ["--map", "job/clean.py:clean", "--map-depends", "job/data/word.txt", "--tokenizer", words_json, "--json"]
    summary = json.loads(cli("tokenize", lines_file, "--output", out, *flags, check=True).stdout)
    assert summary["partitions_reused"] == summary["partitions"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """What 7c3c57e made with `--map`, and a function that gives the ids of the first characters of each text."""
    monkeypatch.chdir(shutil.copytree(STORED / "mapped", tmp_path / "mapped"))
    columns = json.loads((STORED / "columns.json").read_text())
    tokenizer = Tokenizer.from_file(str(STORED / "counts/tokenizer.json"))
    return columns, lambda chars: [tokenizer.encode(text[:chars]).ids for text in columns["text"]]


@pytest.mark.parametrize(("name", "chars"), [("clean", 20), ("plain", 10)])
def test_an_output_that_has_not_recorded_its_modules_opens_and_is_redone(stored, run, name, chars):
    columns, first = stored
    assert tokenmill.open(f"by-{name}")["input_ids"] == first(10)
    Path("helpers.py").write_text(Path("helpers.py").read_text().replace("10", "20"))
    rerun = partial(run, columns, tokenizer=STORED / "counts", map=f"{name}.py:clean", output=f"by-{name}")
    data = rerun()
    assert (data["input_ids"], data.summary["partitions_reused"]) == (first(chars), 0)
    assert rerun().summary["partitions_reused"] == 1
    if name == "clean":
        Path("helpers.py").write_text("shorten = str.lower\n")
        with pytest.raises(InputError, match="the modules that `map` imports: was helpers"):
            rerun()


def test_a_stream_resumes_from_a_state_that_has_not_recorded_its_modules(stored):
    columns, first = stored
    loader = tokenmill.stream(columns, tokenizer=STORED / "counts", map="clean.py:clean", batch_size=2)
    loader.load_state_dict(json.loads(Path("stream-state.json").read_text()))
    rows = [ids[mask == 1].tolist() for batch in loader for ids, mask in zip(*batch.values(), strict=True)]
    assert rows == first(10)[2:]
