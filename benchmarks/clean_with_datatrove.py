"""datatrove's filters as FineWeb runs them, in one process. It writes each record's decision.

    clean_with_datatrove.py INPUT OUTPUT_DIR

The input is JSON Lines, or a WARC whose text Trafilatura extracts first. OUTPUT_DIR gets `kept` and `dropped`.
"""

import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.filters import (
    C4QualityFilter,
    FineWebQualityFilter,
    GopherQualityFilter,
    GopherRepetitionFilter,
)
from datatrove.pipeline.readers import JsonlReader, WarcReader
from datatrove.pipeline.writers import JsonlWriter


def main(source: Path, output: Path) -> None:
    def writer(name: str) -> JsonlWriter:
        return JsonlWriter(str(output / name), compression=None)

    if source.suffix == ".jsonl":
        reading = [JsonlReader(str(source.parent), glob_pattern=source.name)]
    else:
        reading = [WarcReader(str(source.parent), glob_pattern=source.name), Trafilatura(favour_precision=True)]
    filters = [
        GopherRepetitionFilter(exclusion_writer=writer("dropped/repetition")),
        GopherQualityFilter(exclusion_writer=writer("dropped/quality")),
        C4QualityFilter(filter_no_terminal_punct=False, exclusion_writer=writer("dropped/c4")),
        FineWebQualityFilter(exclusion_writer=writer("dropped/fineweb")),
    ]
    LocalPipelineExecutor([*reading, *filters, writer("kept")], logging_dir=str(output / "logs")).run()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
