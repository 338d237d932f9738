"""Fill the cache of kernels for an image: for cleaning, `dedup`, each preset of `train`, and the named tokenizers."""

import sys
import tempfile
import warnings
from pathlib import Path

import tokenmill

TEXTS = ["The first run on a machine compiles what it needs."]


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore")  # so little text fills no vocabulary
    with tempfile.TemporaryDirectory() as folder:
        (items := Path(folder, "items.txt")).write_text(TEXTS[0])
        settings = {"filter": "gopher", "decontaminate": items, "dashboard": "off", "quiet": True}
        text = tokenmill.clean(iter(TEXTS), output=Path(folder, "text"), **settings)
        tokenmill.dedup(text, output=Path(folder, "unique"), near=0.8, dashboard="off", quiet=True)
    for preset in ("gpt2", "llama3", "bert"):
        with tempfile.TemporaryDirectory() as output:
            trained = tokenmill.train(
                iter(TEXTS), preset=preset, vocab_size=300, output=output, dashboard="off", quiet=True
            )
        tokenmill.Encoder(trained).encode(TEXTS)
    for name in names:
        tokenmill.Encoder(name).encode(TEXTS)


if __name__ == "__main__":
    main(sys.argv[1:])
