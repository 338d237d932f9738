import argparse
import datetime
import os
import pickle
import re
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pandas as pd
import pytest

from tokenmill import InputError
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.user_code.function import parse_user_function

SOURCE = """
import re
STOP = {"the", "a", "of"}
SPACES = re.compile(" +")
def helper(text, times=1):
    return " ".join(word for word in SPACES.split(text) if word not in STOP) * times
def clean(batch):
    return {"text": [helper(text) for text in batch["text"]]}
"""


def defined(source):
    namespace = {"__name__": "script"}
    exec(source, namespace)
    return parse_user_function(namespace["clean"])


def from_file(folder, source):
    (folder / "code.py").write_text(source)
    return parse_user_function(f"{folder}/code.py:clean")


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("def clean", "# a comment\n\n\ndef clean", True),
        ('{"text": [', '{\n"text": [', True),
        ("helper(text) for", "helper(text.lower()) for", False),
        ("times=1", "times=2", False),
        ('"of"', '"in"', False),
        ('" +"', '" *"', False),
    ],
)
def test_the_fingerprint_follows_the_code_and_not_its_layout(tmp_path, old, new, is_same):
    changed = SOURCE.replace(old, new)
    assert (defined(SOURCE).fingerprint == defined(changed).fingerprint) == is_same
    assert (from_file(tmp_path, SOURCE).fingerprint == from_file(tmp_path, changed).fingerprint) == is_same


def test_captured_values_count():
    def closure(end):
        return lambda batch: end

    class Append:
        def __init__(self, end):
            self.end = end

        def __call__(self, batch):
            return self.end

    for make in (closure, Append, lambda end: partial(Append.__call__, end)):
        assert len({parse_user_function(make(end)).fingerprint for end in "aab"}) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda n: argparse.Namespace(size=n),
        lambda n: datetime.date(2020, 1, n),
        lambda n: np.arange(5000) * n,
        lambda n: pd.Series([n]),
        lambda n: re.compile("a" * n).sub,
        lambda n: ("{}" * n).format,
        lambda n: np.vectorize(lambda text: text * n),
        lambda n: type("Rule", (), {"size": property(lambda self: n)})(),
    ],
)
def test_captured_objects_of_any_kind_count(make):
    assert len({parse_user_function(lambda batch, value=make(n): value).fingerprint for n in (1, 1, 2)}) == 2  # noqa: B008


def test_the_fingerprint_is_the_same_in_every_process():
    code = f"{SOURCE}\nfrom tokenmill.tasks.user_code import function\nprint(function.parse_user_function(clean))"
    runs = [
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert runs[0] == runs[1]


def test_a_file_is_not_run_by_the_driver_and_need_not_be_on_the_worker(tmp_path):
    function = from_file(tmp_path, f"{SOURCE}\nopen({str(tmp_path / 'ran')!r}, 'w').close()")
    (tmp_path / "code.py").unlink()
    assert not (tmp_path / "ran").exists()
    assert pickle.loads(pickle.dumps(function))({"text": ["the end"]}) == {"text": ["end"]}


def test_a_module_is_found_in_the_working_folder_or_among_the_installed_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_package").mkdir()
    for path in ("my_code.py", "my_package/inner.py"):
        (tmp_path / path).write_text(SOURCE)
    for name in ("my_code:clean", "my_package.inner:clean"):
        assert parse_user_function(name)({"text": ["a b"]}) == {"text": ["b"]}
    (tmp_path / "my_package/inner.py").write_text(SOURCE.replace('"a", ', ""))
    assert parse_user_function("my_package.inner:clean")({"text": ["a b"]}) == {"text": ["a b"]}
    assert parse_user_function("copy:deepcopy")({"text": ["a"]}) == {"text": ["a"]}
    with pytest.raises(InputError, match="has no function 'claen'. Did you mean 'clean'"):
        parse_user_function("my_code:claen")({})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("clean", "give FILE.py:FUNCTION"),
        ("missing.py:clean", "missing.py cannot be read"),
        ("no_such_module:clean", "there is no module"),
        (".:clean", "there is no module"),
        ("broken.py:clean", "line 1 of .*broken.py is not valid Python"),
        (partial(print, threading.Lock()), "cannot be sent to the workers"),
    ],
)
def test_a_wrong_function_is_refused_with_the_settings(tmp_path, monkeypatch, function, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("def clean(:")
    with pytest.raises(InputError, match=f"map[=`].*{message}"):
        Settings.parse({"map": function})
