"""Values that no run could use are refused by name."""

import sys
import threading

import pytest
from support import read

import tokenmill
from tokenmill import InputError
from tokenmill.flows.commands import COMMANDS, load_command
from tokenmill.tasks.config.settings import COMPARE, FOREIGN_KEYWORDS, READ, RUN, STREAM, Settings

SCHEMAS = [*(load_command(name).schema for name in COMMANDS), RUN, COMPARE, STREAM, READ]
NUMBERS = {
    name: schema
    for schema in reversed(SCHEMAS)
    for name, field in schema.keywords.items()
    if field.json_schema_extra["metavar"] in ("N", "[NAME=]N", "SECONDS", "SIZE")
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_of_20_digits(name):
    needed = {"fraction": "test=0.1"} if NUMBERS[name].command == "split" else {}
    with pytest.raises(InputError, match=f"^{name}=.*(too large|less than)"):
        Settings.parse(needed | {name: "9" * 20}, NUMBERS[name])


@pytest.mark.parametrize("name", ["idna", "punycode", "undefined", "base64", "rot13", "zlib", "utf\0"])
def test_a_codec_that_is_not_for_text_files(name):
    with pytest.raises(InputError, match="encoding=.*no such encoding of text files"):
        Settings.parse({"encoding": name})


def test_a_nul_in_a_path(tmp_path):
    with pytest.raises(InputError, match="spill_dir=.*NUL"):
        Settings.parse({"spill_dir": tmp_path / "a\0"})
    for call in (tokenmill.open, tokenmill.run, lambda path: read(tmp_path, spool=path)):
        with pytest.raises(InputError, match="a path cannot hold the character"):
            call(f"{tmp_path}/a\0")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("truncation", "max_length="), ("padding", "pad=True"), ("batched", "map="), ("num_proc", "workers=")],
)
def test_another_librarys_keyword_names_ours(theirs, ours):
    with pytest.raises(InputError, match=f"no setting '{theirs}'.*{ours}"):
        tokenmill.tokenize("in", tokenizer="none", output="out", **{theirs: True})


def test_all_advice_is_about_keywords_that_exist():
    assert {ours for ours, _ in FOREIGN_KEYWORDS.values()} <= {name for schema in SCHEMAS for name in schema.keywords}


def test_a_timeout_that_means_for_ever_fits_the_systems_timers():
    run = Settings.parse({"cluster_timeout": sys.maxsize, "stall_timeout": sys.maxsize}).run
    assert max(run.cluster_timeout, run.stall_timeout) < threading.TIMEOUT_MAX
