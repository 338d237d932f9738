"""Results in words. They are plain text, so that a log reads as well as a terminal.

All output goes through `say` or `show`, since a record, a column or a file name can hold a terminal's commands.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, starmap
from operator import itemgetter
from typing import Any, TextIO

import orjson

from tokenmill.tasks.common.errors import quote_names
from tokenmill.tasks.common.units import escape_unprintable, format_bytes, format_seconds, plural
from tokenmill.tasks.config.settings import describe_settings

SHOWN_CHARS, SHOWN_PASSAGES, SAMPLE_CHARS = 400, 40, 50
NAME_WIDTH = 12
NEXT_LINE = "\n" + " " * (NAME_WIDTH + 2)  # within a cell of a table
OVERCOME = {"retries": "retries:", "workers_lost": "lost workers:"}
# Around trained text, until it is printed. Quoting escapes these two wherever a corpus has them.
TRAINED, END_TRAINED = "\ufdd0", "\ufdd1"
COLOUR = {ord(TRAINED): "\x1b[32m", ord(END_TRAINED): "\x1b[0m"}
BRACKETS = {ord(TRAINED): "⟦", ord(END_TRAINED): "⟧"}
BAR_WIDTH = 20
COMPARISON_HEADINGS = ("tokenizer", "bytes/token", "", "tokens/word", "fallback", "unknown", "vocabulary used")

Facts = Mapping[str, Any]


def say(text: str) -> None:
    """Print a message to standard error, with control characters escaped."""
    print(_highlight_trained(escape_unprintable(text), sys.stderr), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Print a result to standard output, with control characters escaped."""
    print(_highlight_trained(escape_unprintable(text), sys.stdout), flush=True)


def print_json(value: Any) -> None:
    """Print a value to standard output as one line of JSON."""
    print(escape_unprintable(orjson.dumps(value, default=str).decode()), flush=True)


def _highlight_trained(text: str, stream: TextIO) -> str:
    """Trained text is green on a terminal, and between brackets elsewhere."""
    has_colour = (stream.isatty() or os.environ.get("FORCE_COLOR")) and not os.environ.get("NO_COLOR")
    return text.translate(COLOUR if has_colour else BRACKETS)


def _format_table(title: str, rows: Mapping[str, str]) -> str:
    return "\n".join([title, *(f"  {name:<{NAME_WIDTH}}{text}" for name, text in rows.items() if text)])


def _count_rows(facts: Facts) -> dict[str, str]:
    skipped = ", ".join(f"{count:,} {reason}" for reason, count in facts["skipped"].items() if "funnel" not in facts)
    cut, conflicts = facts.get("truncated_records"), facts.get("conflicts")
    thoughts = facts.get("left_out_reasoning")
    return {
        "records": f"{facts['records']:,}" + (f" (skipped: {skipped})" if skipped else ""),
        "added": f"{facts['added_by_map']:,} by --map" if facts.get("added_by_map") else "",
        **_cleaning_rows(facts),
        "rows": f"{facts['rows']:,}",
        "tokens": f"{facts['tokens']:,}" if facts["tokens"] or "text_tokens" in facts else "",
        "trained": plural(facts["trained_tokens"], "token") if "trained_tokens" in facts else "",
        "left out": f"the reasoning of {plural(thoughts, 'earlier or untrained turn')}" if thoughts else "",
        "unfilled": f"{facts['waste']:.2%} of the rows' length" if "waste" in facts else "",
        "splits": ", ".join(f"{name} {split['rows']:,}" for name, split in facts.get("splits", {}).items()),
        "against": f"{facts['found_in_against']:,} of the duplicates" if "found_in_against" in facts else "",
        "conflicts": f"{plural(conflicts, 'record')} kept, with an earlier text and other labels" if conflicts else "",
        "datasets": NEXT_LINE.join(starmap(_describe_mixed_dataset, facts.get("datasets", {}).items())),
        "unknown": plural(facts["unknown_tokens"], "token") if facts.get("unknown_tokens") else "",
        "classes": quote_names(facts["classes"], 10) if facts.get("classes") else "",
        "truncated": f"{plural(facts['truncated_tokens'], 'token')} from {plural(cut, 'record')}" if cut else "",
    }


def _cleaning_rows(facts: Facts) -> dict[str, str]:
    taken, exempt, items = facts.get("taken_as_english"), facts.get("not_english"), facts.get("test_items")
    english = [
        taken and f"{plural(taken, 'record')} in Latin script taken as English, since --language was not given",
        exempt and f"{plural(exempt, 'record')} exempt from the rules that need English or spaces",
    ]
    left_out = items and f"{items['short_items']:,} short ones, and {items['letterless_ngrams']:,} letterless n-grams"
    counts = {"email": facts.get("redacted_emails"), "IP": facts.get("redacted_ips")}
    return {
        "funnel": NEXT_LINE.join(_describe_funnel(facts.get("funnel", ()))),
        "English": NEXT_LINE.join(filter(None, english)),
        "test items": f"{items['items']:,} (left out: {left_out})" if items else "",
        "redacted": ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count),
        "dropped": f"kept in {facts['dropped']}" if "dropped" in facts else "",
    }


def _describe_funnel(steps: Sequence[Facts]) -> Iterator[str]:
    """A line for each step, and under it one for each reason, with the start or the place of a record."""
    width = max((len(name) + 2 for step in steps for name in (step["step"], *step["skipped"])), default=0)
    digits = max((len(f"{step['records']:,}") + 1 for step in steps), default=0)
    for step in steps:
        yield f"{step['step']:<{width}}  {step['left']:>{digits},} left"
        for reason, count in step["skipped"].items():
            shown = (
                repr(" ".join(sample["text"].split())[:SAMPLE_CHARS]) if sample["text"] else sample["source"]
                for sample in step["samples"][reason]
            )
            yield f"{'  ' + reason:<{width}}  {-count:>{digits},} {next(shown, '')}".rstrip()


def _describe_mixed_dataset(name: str, taken: Facts) -> str:
    return f"{name}: {taken['share']:.2%} of the tokens, {plural(taken['rows'], 'row')}, {taken['epochs']:,.2f} epochs"


def _describe_shards(facts: Facts) -> str:
    return (
        f"{facts['shards']:,} ({format_bytes(facts['output_bytes'])}), from {plural(facts['partitions'], 'partition')}"
    )


def _training_rows(facts: Facts) -> dict[str, str]:
    sampled = f"kept {facts['share_kept']:.1%} of their bytes, by sampling those rarer than {facts['threshold']:,}"
    rates = [f"{rate:.2f} in {name}" for name, rate in facts["bytes_per_token"].items() if rate]
    new = f", of which {facts['new_tokens']:,} are new and listed in new_tokens.json" if "new_tokens" in facts else ""
    return {
        "records": _count_rows(facts)["records"],
        **_cleaning_rows(facts),
        "words": f"{facts['words']:,} distinct ({format_bytes(facts['word_bytes'])})",
        "exact": "yes" if facts["exact"] else f"no: {sampled if facts['threshold'] != 1 else 'long words were cut'}",
        "vocabulary": plural(facts["vocab_size"], "token") + new,
        "bytes/token": NEXT_LINE.join(rates),
        "counted": plural(facts["partitions"], "partition"),
    }


def _content_rows(kind: str, facts: Facts) -> dict[str, str]:
    """The summary's rows on what the output holds. The last of them counts the partitions."""
    return _training_rows(facts) if kind == "train" else _count_rows(facts) | {"shards": _describe_shards(facts)}


def describe(command: str, facts: Facts) -> str:
    """The text that ends a command: its summary, or the result of its dry run."""
    if facts.get("dry_run"):
        return describe_dry_run(facts) if "sample" in facts else _describe_plan(facts)
    rows = _content_rows(command, facts)
    rows[next(reversed(rows))] += f", {facts['partitions_reused']:,} reused" if facts["partitions_reused"] else ""
    ceiling = f" of {format_bytes(facts['memory_bytes'])}" if facts["memory_bytes"] else " on this machine"
    rows |= {
        "kept": f"the rows of {plural(missing, 'missing input')}" if (missing := facts.get("missing_inputs")) else "",
        "listed in": f"{facts['output']}/.tokenmill/duplicates.jsonl" if command == "dedup" else "",
        "version": str(facts["version"]) if facts.get("keep_versions") else "",
        "engine": facts["engine"],
        "overcame": ", ".join(f"{what} {facts[name]:,}" for name, what in OVERCOME.items() if facts[name]),
        "memory": f"{format_bytes(facts['peak_memory_bytes'])}{ceiling} at the peak",
    }
    return _format_table(f"Wrote {facts['output']} in {format_seconds(facts['seconds'])}", rows)


def describe_status(facts: Facts) -> str:
    """The text of `tokenmill status`."""
    settings = describe_settings(facts["settings"])
    if facts["complete"]:
        replacing = "has been begun. If its run has stopped, rerun the command, without --overwrite, to resume."
        rows = _content_rows(facts["kind"], facts) | {
            "version": _describe_versions(facts),
            "replacement": replacing if facts["is_being_replaced"] else "",
            "settings": settings,
        }
        return _format_table(f"{facts['output']} is complete", rows)
    whole = f" of {format_bytes(facts['input_bytes'])}" if facts["input_bytes"] else ""
    done = f"{plural(facts['partitions_done'], 'partition')}, {format_bytes(facts['input_bytes_done'])}{whole}"
    title = f"{facts['output']} is not complete. If its run has stopped, rerun the command to resume."
    merged = ""
    if "rounds_done" in facts:
        merged = f"{plural(facts['rounds_done'], 'round')}, with {plural(facts['vocab_size_done'], 'token')} so far"
    return _format_table(title, {"done": done, "merged": merged} | _count_rows(facts) | {"settings": settings})


def _describe_versions(facts: Facts) -> str:
    *earlier, latest = facts["versions"]
    return f"{latest} (also kept: {', '.join(map(str, earlier))})" if earlier else str(latest)


def _describe_plan(facts: Facts) -> str:
    size, table = facts["input_bytes"], facts.get("word_table")
    plan = {
        "input": f"{format_bytes(size)} in {plural(facts['partitions'], 'partition')}" if size else "",
        "output": f"about {plural(facts['tokens'], 'token')}" if facts["tokens"] else "",
        "engine": facts["engine"],
        "word table": f"up to {format_bytes(table)}" if table else "",
        "a rerun": NEXT_LINE.join(facts["redone_in_full"]),
    }
    return _format_table("Dry run: the checks passed, and nothing was written", plan)


def describe_dry_run(facts: Facts) -> str:
    """The text of `tokenize --dry-run`: the estimates, the sample's counts and its first rows."""
    sample, reason = facts["sample"], facts["engine_reason"]
    names = {"0": "least", "50": "median", "100": "most"}
    spread = ", ".join(f"{names.get(share, f'{share}%')} {n:,}" for share, n in sample["length_percentiles"].items())
    plan = {"engine": facts["engine"] + (f" ({reason})" if reason else "")}
    if facts["partitions"] is not None:
        plan |= {
            "input": f"{format_bytes(facts['input_bytes'])} in {plural(facts['partitions'], 'partition')}",
            "output": f"about {plural(facts['rows'], 'row')}, {plural(facts['tokens'], 'token')}, "
            + format_bytes(facts["output_bytes"]),
            "time": f"about {format_seconds(facts['seconds'])} on {plural(facts['workers'], 'worker')}",
        }
    parts = [
        _format_table("Dry run: nothing was written", plan),
        _format_table("The sample", _count_rows(sample) | {"lengths": spread and f"{spread} (tokens of text)"}),
        *describe_columns(facts["input_columns"]),
        *describe_rows(sample["first_rows"], 0),
    ]
    return "\n".join(parts)


def describe_columns(fates: Mapping[str, str]) -> Iterator[str]:
    """The table of what became of each column of the input, if that is known."""
    if fates:
        width = max(map(len, fates)) + 2
        yield "\n".join(["The input's columns", *(f"  {name:<{width}}{fate}" for name, fate in fates.items())])


def describe_rows(rows: list[dict[str, Any]], start: int, most_chars: int | None = SHOWN_CHARS) -> Iterator[str]:
    """The text of each decoded row, numbered from `start`.

    Corpus text is shown quoted, so that its control characters cannot drive the terminal.
    """

    def short(text: str) -> str:
        return text if most_chars is None or len(text) <= most_chars else f"{text[:most_chars]}..."

    for number, row in enumerate(rows, start):
        width = max(map(len, row["columns"])) + 2
        lines = [f"Row {number:,}"]
        for name, value in row["columns"].items():
            count = f"({len(value):,}) " if isinstance(value, list) else ""
            shown = (
                f"{value[:12]!r}"[:-1] + ", ...]" if count and most_chars and len(value) > 12 else short(repr(value))
            )
            lines.append(f"  {name:<{width}}{count}{shown}")
            if name in row.get("passages", ()):
                lines.append(f"  {'':<{width}}{_quoted_passages(row['passages'][name], most_chars)}")
            elif name in row["decoded"]:
                lines.append(f"  {'':<{width}}{short(repr(row['decoded'][name]))}")
        yield "\n".join(lines)


def _quoted_passages(passages: Sequence[Facts], most_chars: int | None) -> str:
    """A long passage loses its middle, since its two ends show whether the mask is right."""
    shown = []
    for passage in passages[: SHOWN_PASSAGES if most_chars else None]:
        text = repr(passage["text"] + '"')[1:-2]  # with that quote in it, the quotes around it are single ones
        if most_chars and len(text) > most_chars // 2:
            text = f"{text[: most_chars // 4]}...{text[-most_chars // 4 :]}"
        shown.append(f"{TRAINED}{text}{END_TRAINED}" if passage["is_trained"] else text)
    return f"'{''.join(shown)}'" + "..." * (len(shown) < len(passages))


def describe_comparison(rows: Sequence[Facts]) -> str:
    """A table for each input. The bars of all have one scale, and a longer one is better."""
    most = max(row["bytes_per_token"] for row in rows)
    cells = [_comparison_cells(row, most) for row in rows]
    widths = [max(map(len, column)) for column in zip(COMPARISON_HEADINGS, *cells, strict=True)]

    def line(parts: Sequence[str]) -> str:
        name, size, bar, *others = zip(parts, widths, strict=True)
        aligned = [str.ljust(*name), str.rjust(*size), str.ljust(*bar), *(str.rjust(*other) for other in others)]
        return "  " + "  ".join(aligned)

    by_input = groupby(zip(map(itemgetter("input"), rows), cells, strict=True), itemgetter(0))
    return "\n\n".join(
        "\n".join([name, line(COMPARISON_HEADINGS), *(line(own) for _, own in group)]) for name, group in by_input
    )


def _comparison_cells(row: Facts, most: float) -> tuple[str, ...]:
    return (
        row["tokenizer"],
        f"{row['bytes_per_token']:.2f}",
        "█" * round(BAR_WIDTH * row["bytes_per_token"] / most),
        f"{row['tokens_per_word']:.2f}",
        f"{row['fallback_share']:.1%}",
        f"{row['unknown_share']:.1%}",
        f"{row['vocab_share']:.1%}",
    )
