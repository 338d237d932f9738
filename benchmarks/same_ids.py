"""Every document of `prose` and `multilingual`, against AutoTokenizer's backend on the whole document."""

import sys

from harness import BERT, GPT2, Verdicts, both_corpora, documents, fresh, measure, rows_of, tokenize
from transformers import AutoTokenizer

NAMES = [GPT2, "FacebookAI/roberta-base", BERT, "google-t5/t5-small", "FacebookAI/xlm-roberta-base"]


def main() -> None:
    with Verdicts() as verdict:
        for name in sys.argv[1:] or NAMES:
            output = fresh("out")
            run = measure(tokenize(*both_corpora(), "--tokenizer", name, "--output", output, "--memory", "1.5GB"))
            reference, texts = AutoTokenizer.from_pretrained(name).backend_tokenizer, documents(*both_corpora())
            reference.no_truncation()
            reference.no_padding()
            count = wrong = 0
            for batch in rows_of(output):
                theirs = reference.encode_batch_fast([next(texts) for _ in range(len(batch))])
                wrong += sum(ids != one.ids for ids, one in zip(batch["input_ids"].to_pylist(), theirs, strict=True))
                count += len(batch)
            how = f"{run.summary['engine']}, {run.summary['workers']} workers, {run}"
            verdict(f"{name} ({how}): {wrong} of {count:,} documents differ", not wrong and next(texts, None) is None)


if __name__ == "__main__":
    main()
