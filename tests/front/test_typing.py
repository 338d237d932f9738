import subprocess
import sys
from pathlib import Path

import pytest
from write_keywords import PATH, keywords_source

from tokenmill.tasks.config.formats import FORMATS
from tokenmill.tasks.config.renderers import DEFAULT, RENDERERS
from tokenmill.tasks.render.protocol import load_renderer
from tokenmill.tasks.sources.any_format import load_format
from tokenmill.tasks.sources.protocol import STREAMS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PROGRAM = """
import tokenmill
data = tokenmill.tokenize("in", tokenizer="x", output="out", max_length={"q": 3}, memory="1GB", map=len)
rows: int = data.summary["rows"] + len(tokenmill.pack(data, output="packed", length=8))
estimate: int | None = tokenmill.tokenize("in", tokenizer="x", output="out", dry_run=True)["rows"]
tokenmill.tokenize("in", tokenizer="x", output="out", max_len=3)
tokenmill.stream("in", tokenizer="x", overflow="windows")
tokenmill.pack(data, output="packed")
data.summary["row"]
"""


def test_the_typed_keywords_follow_the_settings():
    assert PATH.read_text() == keywords_source(), "run: make keywords"


def test_mypy_finds_the_wrong_calls_of_a_program_and_no_others(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    done = subprocess.run([sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True)
    errors = [line for line in done.stdout.splitlines() if ": error:" in line]
    assert {line.rpartition("program.py:")[2][0] for line in errors} == set("6789"), done.stdout


def test_every_module_in_the_tables_has_its_protocols_functions():
    """The tables name their modules, so mypy cannot check this."""
    for format in FORMATS:
        assert all(callable(getattr(load_format(format).module, name)) for name in ("head", "split", "read", "locate"))
    for kind in STREAMS:
        assert all(callable(getattr(kind.load(), name)) for name in ("accepts", "read"))
    assert all(callable(load_renderer(name).renderer) for name in (DEFAULT, *RENDERERS))
