import csv
import io
import random

import pandas
import pytest
from support import PROSE, read

from tokenmill import InputError
from tokenmill.tasks.sources.formats import frames
from tokenmill.tasks.sources.formats.csv_layout import Dialect, RowEndScanner


@pytest.fixture
def file(tmp_path):
    def file(text, name="in.csv"):
        (tmp_path / name).write_bytes(text.encode(errors="surrogateescape"))
        return tmp_path / name

    return file


def test_every_cell_is_literal_text(file):
    cells = ["NA", "null", "None", "nan", "007"]
    found = read(file("\ufefftext,id\n" + "".join(f"{cell},{cell}\n" for cell in cells)), keep="id")
    assert found.texts == found.kept("id") == cells


@pytest.mark.parametrize("size", [1, 7, 64, 1000, 100_000, 10**7])
def test_quoted_lines_that_look_like_rows(file, size):
    texts = ["".join(f"{n},row\n" for n in range(50)), 'say "hi"', "é" * 200_000, '5" nail', "cr\r\nlf", "nul\0"]
    cells = [text if text == '5" nail' else '"' + text.replace('"', '""') + '"' for text in texts]
    path = file("id,text\r\n" + "\r\n".join(f"{n},{cell}" for n, cell in enumerate(cells)))
    assert read(path, partition_size=size).texts == texts


@pytest.mark.parametrize("seed", range(20))
def test_rows_end_where_pythons_parser_ends_them_in_chunks_of_any_size(seed):
    rng = random.Random(seed)
    text, spaced = "".join(rng.choices('a",\n ', weights=[2, 4, 2, 2, 2], k=400)) + 'a"\n', seed % 2 == 0
    lines, wanted = io.StringIO(text), []
    for _ in csv.reader(iter(lines.readline, ""), skipinitialspace=spaced):
        wanted.append(lines.tell())
    scanner, at, ends = RowEndScanner(Dialect(",", "\n", True, spaced)), 0, []
    while at < len(text):
        size = rng.randint(1, 1 + seed)
        ends += (scanner(text[at : at + size].encode()) + at).tolist()
        at += size
    assert ends == wanted


@pytest.mark.parametrize(
    "text",
    [
        "id;text\n1;a, b\n2;c\n",
        'id, text\n1, "a, b"\n2,  c\n',
        "id\ttext\n1\ta, b\n2\tc\n",
        "sep=|\nid|text\n1|a, b\n2|c",
        'ID, Text \n1,"a, b"\n2,c\n',
        'My export,\n\nid,text\n1,"a, b"\n\n,\n2,c\n',
        'id,text\r1,"a, b"\r2,c\r',
        '"id","text",\n"1","a, b",\n"2","c",\n',
        'id,text\n1,"a, b",\n2,c,,\n',
    ],
)
@pytest.mark.parametrize("size", [1, 1000])
def test_files_as_people_save_them(file, text, size):
    found = read(file(text), keep="id", partition_size=size)
    assert (found.texts, found.kept("id")) == (["a, b", "c"], ["1", "2"])


def test_a_title_is_reported_and_a_row_of_data_is_never_taken_for_the_header(file):
    assert "1 row above the header" in read(file("Export\nid,text\n1,a\n")).notes[0]
    with pytest.raises(InputError, match="no column 'text'. Its columns are: 'id', 'body'"):
        read(file("id,body\n1,text\n2,a;b;c\n"))


@pytest.mark.parametrize(
    ("row", "cause"), [("2,b,c", "3 cells"), ("2", "1 cell,"), ('2,"b" c', "quote"), ("2,\udcff", "UTF-8")]
)
def test_a_bad_row_stops_the_run_or_costs_only_itself(file, row, cause):
    path = file(f"id,text\n1,a\n{row}\n3,z\n")
    with pytest.raises(InputError, match=rf"in.csv, line 3 .*{cause}"):
        read(path)
    found = read(path, on_bad_record="skip")
    assert (found.texts, found.skipped) == (["a", "z"], {"bad_record": 1})


@pytest.mark.parametrize("rest", ["3,c\n" * 10, '3,"c"\n' * 10, "3,c\n" * 10**6], ids=["open", "closed later", "long"])
def test_a_quote_that_never_closes_does_not_swallow_the_file(file, rest, monkeypatch):
    monkeypatch.setattr(frames, "LONGEST_RECORD_BYTES", 2_000_000)
    with pytest.raises(InputError, match=r"line 3 .*quote.*no_quotes=True"):
        read(file('id,text\n1,a\n2,"b\n' + rest), on_bad_record="skip", partition_size=100)


def test_rows_may_end_in_carriage_returns_while_a_cell_has_line_feeds(file):
    assert read(file('id,text\r1,"two\nlines"\r2,c\r')).texts == ["two\nlines", "c"]


def test_a_file_that_does_not_quote(file):
    path = file('text\tn\n"Hi," she said\t1\n"open\t2\n', "in.tsv")
    assert read(path, no_quotes=True, partition_size=1).texts == ['"Hi," she said', '"open']


def test_a_column_named_twice_is_refused(file):
    with pytest.raises(InputError, match="2 columns named 'text'"):
        read(file("text,text\na,b\n"))


def test_several_texts_keep_empty_rows_but_not_blank_lines(file):
    found = read(file("q,a\nx,y\n,\n\n"), text=["q", "a"])
    assert (found.texts, found.skipped) == (["x", ""], {"empty": 1})


@pytest.mark.parametrize("size", [5000, 10**6])
@pytest.mark.parametrize("names", [["id", "text"], ["text", "id"], ["id", "text", "n"], ["text"]])
@pytest.mark.parametrize("delimiter", "\t|;,~")
def test_two_stray_quotes_do_not_swallow_the_rows_between_them(file, names, size, delimiter):
    texts = ["a", '"opens', *["plain"] * 4999, 'closes"', "z"]
    rows = [names, *([text if name == "text" else "1" for name in names] for text in texts)]
    path = file("".join(delimiter.join(row) + "\n" for row in rows), "in.tsv" if delimiter == "\t" else "in.csv")
    settings = {"partition_size": size} | ({"delimiter": "~"} if delimiter == "~" else {})
    with pytest.raises(InputError, match='line 3 .*closes 5,000 lines later.*no_quotes=True.*quote_escape="double"'):
        read(path, on_bad_record="skip", **settings)
    assert read(path, no_quotes=True, **settings).texts == texts
    assert len(read(path, quote_escape="double", **settings).texts) == 3


@pytest.mark.parametrize(
    "text",
    [
        'id|text\r\n1|"Well, then\r\n2|she said"\r\n3|z',
        'id,text\n1,"a\n2,b"',
        'id; text\n1; "a\n2; b\n3; c"\n',
        'id|text|note\na|"one|\nb|two|x\n\nc|three"|\n',
        'id,text\n0,"Hi, you"\n1,"a\n' + "2,b\n" * 30 + '3,c"\n',
        'text\n"a\nb"\na 5" nail\n',
        'id,text\n1, one\n2,"two\n3, three\n4, a nail of 5"\n',
        'id\ttext\tn\n5\t"Hello\tx\n6\tshort\n7\tof 5"\tx\n',
    ],
)
def test_a_few_rows_between_stray_quotes_stop_the_run_too(file, text):
    with pytest.raises(InputError, match="look like rows.*no_quotes=True"):
        read(file(text))


@pytest.mark.parametrize("delimiter", ",;|")
@pytest.mark.parametrize("columns", [["text"], ["id", "text"], ["url", "text"], ["text", "url"], ["id", "text", "url"]])
def test_prose_as_pandas_writes_it_needs_no_flag(file, delimiter, columns):
    lines = [line for text in PROSE for line in text.splitlines()]
    texts = ["\n".join(lines[at : at + count]) for count in (2, 3, 9) for at in range(0, len(lines), count)]
    texts = [text for text in [*texts, "Price\nonly 1,000 yen", "Roses\nare red,\nsugar,", "x\nf(a,b)"] if text.strip()]
    frame = pandas.DataFrame({"id": range(len(texts)), "url": "example.org", "text": texts})
    assert read(file(frame[columns].to_csv(index=False, sep=delimiter))).texts == texts


def test_rows_between_quotes_in_different_columns_are_not_skipped_as_one_record(file):
    with pytest.raises(InputError, match="line 2 .*look like rows.*no_quotes=True"):
        read(file('id,text\n"1,a\n2,b\n3,c"\n'), on_bad_record="skip")


def test_a_tsv_that_quotes_prose_and_code_needs_no_flag(file):
    texts = ["two\nlines", "def f():\n\treturn 1", "a\tb\nc\td", "para\n\n" * 200]
    assert read(file("id\ttext\n" + "".join(f'1\t"{text}"\n' for text in texts), "in.tsv")).texts == texts


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize("cell", [r'"say \"hi\", ok"', '"ends \\"\nwith\\""', r'"a\",b"'])
def test_quotes_as_spark_escapes_them(file, cell, size):
    path = file(f'id,text\n1,{cell}\n2,C:\\new\\\n3,"a\\\\,b\\\\"\n')
    with pytest.raises(InputError, match='line [23] .*quote_escape="backslash"'):
        read(path, partition_size=size)
    wanted = [cell[1:-1].replace('\\"', '"'), "C:\\new\\", "a\\,b\\"]
    assert read(path, quote_escape="backslash", partition_size=size).texts == wanted


@pytest.mark.parametrize("rows", [2, 2000])
def test_a_last_row_that_looks_like_a_sum_is_read_with_a_warning(file, rows):
    text = "text,count\n" + "word,2\n" * rows
    found = read(file(f"{text}Total,{2 * rows}\n\n"))
    assert (found.texts[-1], "Delete it if it is a sum" in found.notes[0]) == ("Total", True)
    assert read(file(f"{text}Total recall,3\n")).notes == []
