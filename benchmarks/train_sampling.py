"""The tokens of held-out text when the word table is a tenth of the words, against exact training."""

import json
import re
import warnings
import zlib

import training
from harness import DATA, Verdicts, both_corpora, documents, fresh

import tokenmill

HELD_OUT = 20  # one document in so many
HAN_AND_KANA = re.compile("[\u3040-\u30ff\u4e00-\u9fff]")


def main() -> None:
    warnings.filterwarnings("ignore", "The tokenizer is byte-level and lacks")
    held_out: dict[str, list[str]] = {"Chinese and Japanese": [], "the rest": []}
    with (path := DATA / "train-part.txt").open("w", encoding="utf-8", newline="") as file:
        for document in documents(*both_corpora()):
            if zlib.crc32(document.encode()) % HELD_OUT:
                file.writelines(f"{line}\n" for line in training.lines_of(document))
            else:
                is_unspaced = len(HAN_AND_KANA.findall(document)) > len(document) / 5
                held_out["Chinese and Japanese" if is_unspaced else "the rest"] += training.lines_of(document)

    with Verdicts() as verdict:
        for name, vocab_size in ((training.BYTE_LEVEL, 32_000), (training.JOB_2, training.VOCAB_SIZE)):
            (untrained, trainer), output, table, costs = (
                training.recipe(name, vocab_size),
                fresh("tok"),
                100_000_000,
                [],
            )
            for _ in ("exact", "a tenth"):
                settings = {"word_table": table, "memory": "4GB", "quiet": True}
                trained = tokenmill.train(path, tokenizer=untrained, trainer=trainer, output=output, **settings)
                totals = json.loads((output / ".tokenmill/manifest.json").read_text())["totals"]
                costs.append(
                    {part: sum(map(len, trained.encode_batch_fast(lines))) for part, lines in held_out.items()}
                )
                table = totals["word_bytes"] // 10
            print(f"       {name}, {vocab_size:,}: threshold {totals['threshold']}, {totals['share_kept']:.1%} kept")
            for part, exact in costs[0].items():
                claim = f"{part}: {costs[1][part] / exact - 1:+.2%} on {exact:,} tokens"
                verdict(claim, costs[1][part] <= 1.01 * exact) if name == training.BYTE_LEVEL else print(
                    f"       {claim}"
                )


if __name__ == "__main__":
    main()
