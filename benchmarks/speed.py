"""The whole command beside `datasets.map(num_proc=2)`, on `prose` and `multilingual`, start-up included."""

import sys
from statistics import median

from harness import BERT, GPT2, Verdicts, both_corpora, fresh, measure, tokenize

ROUNDS = 3
SAMPLE_SECONDS = 0.5  # sampling takes from the two cores that are being timed


def with_datasets(name: str, output: str) -> None:
    """The usual way, with nothing written that tokenmill does not write."""
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    data = datasets.load_dataset("json", data_files=list(map(str, both_corpora())), split="train", cache_dir=output)
    data = data.map(
        lambda batch: tokenizer(batch["text"], return_attention_mask=False, return_token_type_ids=False),
        batched=True,
        num_proc=2,
        remove_columns=data.column_names,
    )
    data.to_parquet(f"{output}/data.parquet")


def main() -> None:
    with Verdicts() as verdict:
        for name in (GPT2, BERT):
            ours = tokenize(*both_corpora(), "--tokenizer", name, "--output", fresh("out"), "--workers", 2)
            theirs = [sys.executable, __file__, name, fresh("out")]
            measure(ours)  # fills the caches of the Hub and of the kernels
            ratios = []
            for _ in range(ROUNDS):
                runs = []
                for command in (ours, theirs):
                    fresh("out")
                    runs.append(measure(command, sample_seconds=SAMPLE_SECONDS))
                print(f"       tokenmill {runs[0]}   datasets {runs[1]}", flush=True)
                ratios.append(runs[1].seconds / runs[0].seconds)
            verdict(f"{name}: {median(ratios):.1f} times as fast, at the median", median(ratios) >= 3)


if __name__ == "__main__":
    with_datasets(*sys.argv[1:]) if sys.argv[1:] else main()
