"""Fill the cache of kernels for an image: for each preset of `train`, and for the tokenizers that are named."""

import sys
import tempfile
import warnings

import tokenmill

TEXTS = ["The first run on a machine compiles what it needs."]


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore")  # so little text fills no vocabulary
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
