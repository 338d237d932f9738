"""Tokenize the source of Python's standard library into windows for GPT-2, and look at the result."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import tokenmill

library = Path(sysconfig.get_path("stdlib"))
others = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
files = sorted(path for path in library.rglob("*.py") if not others & set(path.relative_to(library).parts))

data = tokenmill.tokenize(
    files,
    format="text",
    split_by="file",
    tokenizer="openai-community/gpt2",
    max_length=1024,
    overflow="window",
    keep="_source",
    memory="1GB",
    output=sys.argv[1],
    overwrite=True,
)
print(data, flush=True)
subprocess.run([sys.executable, "-m", "tokenmill", "inspect", sys.argv[1], "--rows", "2"], check=True)
print(f"""
What to try next, after `source .venv/bin/activate`:
  tokenmill report {sys.argv[1]}
      writes one HTML page on this dataset.
  tokenmill tokenize YOUR_FILES --tokenizer openai-community/gpt2 --output out --dry-run
      estimates a run on your own corpus, and writes nothing.
  docs/tutorial.md
      goes from a raw file to a falling loss in ten minutes.""")
