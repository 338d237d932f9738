"""200,000 small files as a folder, a tar and a zip: the same rows, and in no more time."""

import subprocess
import zipfile
from itertools import islice
from pathlib import Path
from statistics import median

import xxhash
from harness import DATA, GPT2, Verdicts, both_corpora, documents, fresh, measure, rows_of, tokenize

FILES, FILE_CHARS, ROUNDS = 200_000, 600, 3


def make_inputs() -> list[Path]:
    folder, tar, zipped = inputs = [DATA / name for name in ("small-files", "small-files.tar", "small-files.zip")]
    if zipped.exists():
        return inputs
    texts = (
        text[at : at + FILE_CHARS] for text in documents(*both_corpora()) for at in range(0, len(text), FILE_CHARS)
    )
    with zipfile.ZipFile(partial := zipped.with_suffix(".partial"), "w", zipfile.ZIP_DEFLATED) as archive:
        for number, text in enumerate(islice(texts, FILES)):
            name = f"{number // 1000}/{number}.txt"
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
            archive.writestr(name, text)
    subprocess.run(["tar", "--create", "--file", tar, "--directory", folder, "."], check=True)
    partial.rename(zipped)
    return inputs


def hash_of_rows(output: Path) -> str:
    ids, lengths = xxhash.xxh3_128(), xxhash.xxh3_128()
    for batch in rows_of(output):
        ids.update(batch["input_ids"].flatten().to_numpy().tobytes())
        lengths.update(batch["input_ids"].value_lengths().to_numpy().tobytes())
    return ids.hexdigest() + lengths.hexdigest()


def main() -> None:
    folder, *archives = inputs = make_inputs()
    runs, hashes = {path: [] for path in inputs}, {}
    for path in inputs * ROUNDS:
        words = [path, "--split-by", "file", "--tokenizer", GPT2, "--memory", "1.5GB", "--output", fresh("out")]
        runs[path].append(measure(tokenize(*words), sample_seconds=0.5))
        hashes[path] = hashes.get(path) or hash_of_rows(DATA / "out")
    seconds = {path: median(run.seconds for run in own) for path, own in runs.items()}
    print(f"       the folder of {runs[folder][0].summary['records']:,} files: {seconds[folder]:.1f} s")
    with Verdicts() as verdict:
        for path in archives:
            peak, ratio = max(run.peak_bytes for run in runs[path]), seconds[path] / seconds[folder]
            verdict(f"{path.name} gives the folder's rows", hashes[path] == hashes[folder])
            verdict(f"it takes {ratio:.2f} of the time, and {peak / 1e6:,.0f} MB", ratio <= 1 and peak <= 1.5e9)


if __name__ == "__main__":
    main()
