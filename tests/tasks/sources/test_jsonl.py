import json
import random

import pandas as pd
import pytest
from support import read, tricky_texts, write_jsonl

from tokenmill import InputError
from tokenmill.tasks.sources.formats.json_scan import ValueEndScanner

TEXTS = [text for text in tricky_texts(0, 25, extra=['\\"', "\\", "},{", "]", '"', "\\\\"] * 8) if text]
RECORDS = [{"n": [n, {"deep": "]"}], "text": text} for n, text in enumerate(TEXTS)]
LAYOUTS = {
    "lines": "\ufeff" + "\r\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "array": json.dumps(RECORDS),
    "pretty array": "\n" + json.dumps(RECORDS, indent=2) + "\n\n",
    "pretty objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS) + "\n",
    "strings": json.dumps(TEXTS, indent=1),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "in.json"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_record_once_at_any_partition_size(path, layout):
    path.write_text(LAYOUTS[layout], newline="")
    for size in (1, 2, 17, 100, 999, 10**6):
        found = read(path, partition_size=size)
        assert (found.texts, found.records) == (TEXTS, len(TEXTS)), size
    assert len(read(path, partition_size=100).partitions) > 5


@pytest.mark.parametrize("seed", range(5))
def test_the_ends_of_values_do_not_depend_on_the_chunks(seed):
    data, rng = LAYOUTS["array"].encode(), random.Random(seed)
    scanner, at, ends = ValueEndScanner("array"), 0, []
    while at < len(data):
        size = rng.randint(1, 4)
        ends += (scanner(data[at : at + size]) + at).tolist()
        at += size
    assert ends == ValueEndScanner("array")(data).tolist()


def test_texts_come_unchanged_whatever_else_the_records_hold(path):
    texts = ["2020-01-01T00:00:00", "long " * 700_000, "007", "nul\0"]
    others = [1, json.loads("[" * 600 + "]" * 600), float("nan"), {"half": "\ud83e"}]
    write_jsonl(path, [{"text": text, "other": other} for text, other in zip(texts, others, strict=True)])
    assert read(path).texts == texts


def test_null_a_missing_field_and_a_blank_line_are_empty(path):
    path.write_text('{"text": "a"}\n{"text": null}\n\n{"id": 1}\n  \n{"text": 1984}\n')
    found = read(path)
    assert (found.texts, found.skipped) == (["a", "1984"], {"empty": 4})
    assert read(path, on_empty="keep").texts == ["a", "", "", "1984"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (rb'{"text": "\ud83e"}', "surrogate"),
        (b'{"text": "\xff"}', "not valid UTF-8"),
        (b'{"text": ["a", "b"]}', "holds a list"),
        (b'{"text": {"a": "b"}}', "holds an object"),
        (b'{"text": "cut', "not valid JSON"),
        (b'["a"]', "not a JSON object"),
        (b"[" * 5000 + b"]" * 5000, "nested"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_record_stops_the_run_or_costs_only_itself(path, line, cause):
    path.write_bytes(b'{"text": "a"}\n' + line + b'\n{"text": "b"}\n')
    with pytest.raises(InputError, match=rf"in.json, line 2 \(byte 14\): .*{cause}.*on_bad_record=.skip"):
        read(path, partition_size=5)
    found = read(path, on_bad_record="skip")
    assert (found.texts, found.skipped) == (["a", "b"], {"bad_record": 1})


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize("text", ['[{"text": "a"}, {"text": "b"}', '[{"text": "a"},', '[{"text": "a}, {"text": "b"}]'])
def test_a_broken_array_cannot_be_skipped(path, text, size):
    path.write_text(text)
    with pytest.raises(InputError, match=r"cut off|not valid JSON"):
        read(path, on_bad_record="skip", partition_size=size)


def test_templates_and_nested_fields(path):
    write_jsonl(path, [{"meta": {"title": "T"}, "a.b": "x"}, {"meta": None, "a.b": "y"}, {}])
    found = read(path, text="{{{meta.title}}} {a.b}")
    assert (found.texts, found.skipped) == (["{T} x", "{} y"], {"empty": 1})


def test_kept_fields_lose_nothing(path):
    records = [
        {"text": "a", "int": 2**62 + 1, "float": 1, "tags": ["x"], "mixed": 1, "object": {"k": 1}},
        {"text": "b", "int": None, "float": 0.5, "tags": [], "mixed": "x", "object": {"other": 2}},
    ]
    found = read(write_jsonl(path, records), keep=["int", "float", "tags", "mixed", "object", "_source"])
    assert found.kept("int") == [2**62 + 1, None]
    assert found.kept("float") == [1.0, 0.5]
    assert found.kept("tags") == [["x"], []]
    assert found.kept("mixed") == ["1", "x"]
    assert found.kept("object") == ['{"k":1}', '{"other":2}']
    assert found.kept("_source") == [f"{path}:byte 0", f"{path}:byte {path.read_text().index(chr(10)) + 1}"]


def test_a_kept_value_is_never_rounded_to_fit(path):
    write_jsonl(path, [{"text": "a", "n": 1}] * 1500 + [{"text": "a", "n": 1.5}])
    with pytest.raises(InputError, match=r"line 1501 .* holds 1.5"):
        read(path, keep="n")


def test_text_under_another_name_does_not_pass_for_empty(path):
    write_jsonl(path, [{"text": "a"}, {"Text": "b"}])
    with pytest.raises(InputError, match=r"line 2 .* has no 'text', but has 'Text'"):
        read(path)
    write_jsonl(path, [{"text": "a"}] + [{"content": "long " * 200}] * 3000)
    with pytest.raises(InputError, match="has no 'text', but has 'content'"):
        read(path)


@pytest.mark.parametrize("size", [1, 1000])
def test_lines_that_end_in_cr_alone(path, size):
    path.write_text("".join(json.dumps(record) + "\r" for record in RECORDS), newline="")
    assert read(path, partition_size=size).texts == TEXTS
    path.write_text('{"text": "a"}\n{"text": "b"}\r{"text": "c"}\n', newline="")
    with pytest.raises(InputError, match="line 2 .*only a carriage return"):
        read(path, partition_size=size)


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("columns", [{"text": ["a", "b"]}, {"id": [1, 2], "text": ["a", "b"]}])
def test_a_frame_that_pandas_wrote_by_columns_names_the_orientation(path, columns, indent):
    pd.DataFrame(columns).to_json(path, indent=indent)
    with pytest.raises(InputError, match='column by column.*orient="records"'):
        read(path)
