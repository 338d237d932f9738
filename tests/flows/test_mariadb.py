"""Tables and queries from a real MariaDB."""

import datetime
import shutil
import time
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

import pytest
import sqlalchemy
from databases import after_partitions, check_job_3
from servers import mariadb
from support import read, read_rows

import tokenmill
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import UNLIMITED
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.reader import RecordReader
from tokenmill.tasks.pipeline.source import open_server_table, open_source

pytestmark = pytest.mark.services

STORED = Path(__file__).parents[1] / "stored/1"


@pytest.fixture(scope="module")
def running():
    with mariadb() as server:
        yield server


@pytest.fixture
def server(running):
    running.execute("DROP DATABASE corpus; CREATE DATABASE corpus CHARACTER SET utf8mb4")
    return running


def create(server, columns, values, rows):
    """The table `t`, with these values for each number `seq` from 1."""
    server.execute(f"SET sql_mode = ''; CREATE TABLE t ({columns}); INSERT INTO t SELECT {values} FROM seq_1_to_{rows}")


def read_ranges(url, size, **options):
    """The number of ranges and their rows, read as workers do and in this process."""
    with ExitStack() as stack:
        source = open_server_table(url, Settings.parse(options), stack)
        readers = [RecordReader(one, source.spec, UNLIMITED) for one in source.partitions(size, Folder(""))]
        return len(readers), [row for reader in readers for batch in reader.batches() for row in batch.to_pylist()]


def test_job_3_gives_the_ids_that_it_gives_from_sqlite(server, run, tmp_path):
    check_job_3(server, run, tmp_path)


SCORES = "id int PRIMARY KEY, score double, text text", "seq, IF(seq % 8, seq / 7e0, 2e-13), 'w1'", 2000


def test_a_small_double_is_kept_and_compared_as_stored(server, run):
    create(server, *SCORES)
    rows = read_rows(run(server.url, keep="score", where="score > 0", partition_size="20KB"))
    assert [row["score"] for row in rows] == [n / 7 if n % 8 else 2e-13 for n in range(1, 2001)]


def test_a_rerun_replaces_the_rows_that_an_earlier_release_made_of_doubles(server, run, out):
    """7c3c57e made the samples from these tables, with these settings. One lost rows, and the other digits."""
    create(server, *SCORES[:2], 40)
    for name, settings in (("filtered", {"keep": "id", "where": "score > 0"}), ("kept", {"keep": "score"})):
        old = tokenmill.open(shutil.copytree(STORED / f"mariadb-{name}", out / name))
        before = [row[settings["keep"]] for row in read_rows(old)]
        assert len(before) == 35 if name == "filtered" else before[7] == "0E-10"
        after = [row[settings["keep"]] for row in read_rows(run(server.socket_url, output=out / name, **settings))]
        assert after == [n if name == "filtered" else n / 7 if n % 8 else 2e-13 for n in range(1, 41)]


@pytest.mark.parametrize(
    ("kind", "usual", "last", "expected"),
    [
        ("double", "1e300", "1.2345678901234567e-200", [1e300, 1.2345678901234567e-200]),
        ("double(20, 15)", "1", "2e-13", [1.0, 2e-13]),
        ("real", "0.1", "-2e-13", [0.1, -2e-13]),
        ("float", "0.1", "16777215", [0.1, 16777215.0]),
        ("float", "1.2345678", "2e-13", [1.2345678, 2e-13]),
        ("decimal(40, 20)", "1.5", "12345678901234567890.00000000000000000001", None),
        ("bit(1)", "0", "1", [0, 1]),
        ("bit(64)", "5", "~0", [5, 2**64 - 1]),
        ("bigint unsigned", "5", "~0", [5, 2**64 - 1]),
        ("bigint unsigned", "5", "6", [5, 6]),
        ("set('z', 'm', 'a', 'q')", "'a,q,z,m'", "''", ["z,m,a,q", ""]),
        ("enum('z', 'a')", "'a'", "'neither'", ["a", ""]),
        ("date", "'2020-01-02'", "NULL", [datetime.date(2020, 1, 2), None]),
        ("date", "'2020-01-02'", "'0000-00-00'", ["2020-01-02", "0000-00-00"]),
        ("datetime", "'2020-01-02 03:04'", "'2020-00-00'", ["2020-01-02 03:04:00", "2020-00-00 00:00:00"]),
        ("time", "'01:02:03'", "'23:59:59'", [datetime.time(1, 2, 3), datetime.time(23, 59, 59)]),
        ("time", "'01:02:03'", "'30:00:00'", ["01:02:03", "30:00:00"]),
        ("time(6)", "'-00:00:01.5'", "'-100:02:03'", ["-00:00:01.500000", "-100:02:03"]),
        ("year", "2020", "0", [2020, 0]),
        ("text CHARACTER SET latin1", "'é€'", "'ß'", ["é€", "ß"]),
        ("json", """'{"a": "😀"}'""", "'[1]'", ['{"a": "😀"}', "[1]"]),
    ],
)
def test_a_value_comes_as_it_is_stored_though_the_first_rows_have_none_like_it(server, kind, usual, last, expected):
    create(server, f"id int PRIMARY KEY, cell {kind}, text text", f"seq, {usual}, 'w1'", 1100)
    server.execute(f"SET sql_mode = ''; UPDATE t SET cell = {last} WHERE id = 1100")
    found = [row["kept:cell"] for row in read_ranges(server.url, 30_000, keep="cell")[1]]
    if not expected:
        found, expected = list(map(Decimal, found)), [Decimal(usual), Decimal(last)]
    assert found == [expected[0]] * 1099 + [expected[1]]


@pytest.mark.parametrize(
    ("kind", "value", "condition"),
    [
        ("double", "2e-13", "> 0"),
        ("float", "0.1", "== 0.1"),
        ("bit(1)", "1", "== 1"),
        ("decimal(30, 20)", "2e-13", "> 0"),
    ],
)
def test_a_condition_finds_the_same_rows_by_each_way_of_reading(server, tmp_path, kind, value, condition):
    create(server, f"id int PRIMARY KEY, cell {kind}, text text", f"seq, IF(seq % 2, {value}, 0), 'w1'", 6)
    settings, query = {"keep": "id", "where": f"cell {condition}"}, "SELECT * FROM t ORDER BY id"
    assert [row["kept:id"] for row in read_ranges(server.url, 100, **settings)[1]] == [1, 3, 5]
    for source in (server.url, tokenmill.sql(query, server.url), tokenmill.sql(query, server.connect)):
        assert read(source, tmp_path, **settings).kept("id") == [1, 3, 5]


@pytest.mark.parametrize(
    ("kind", "value", "key"),
    [
        ("enum('zulu', 'mike', 'alfa', '2', '1')", "seq % 6", "k, n"),
        ("enum('zulu', 'mike', 'alfa')", "seq % 3 + 1", "n, k"),
        ("set('zulu', 'mike', 'alfa')", "seq % 8", "k, n"),
        ("bit(12)", "seq * 7", "k"),
        ("bigint unsigned", "~0 - seq", "k"),
        ("double", "seq * 1e-13 / 3", "k"),
        ("float", "1 + seq * 1e-6", "k"),
        ("decimal(40, 20)", "1 + seq * 0.00000000000000000001", "k"),
        ("date", "ELT(seq % 3 + 1, '0000-00-00', '2020-00-00', '2020-01-01')", "k, n"),
        ("time(3)", "SEC_TO_TIME(seq * 1000.5 - 100000)", "k"),
        ("varchar(9) COLLATE utf8mb4_general_ci", "ELT(seq % 5 + 1, 'a', 'A', 'ä', 'B', 'b ')", "k, n"),
        ("varbinary(16)", "UNHEX(MD5(seq))", "k"),
        ("uuid", "UUID()", "k"),
    ],
)
@pytest.mark.parametrize("scheme", ["mariadb", "mysql"])
def test_a_key_of_any_type_gives_each_row_once_in_its_order(server, scheme, kind, value, key):
    create(server, f"k {kind}, n int, text text, PRIMARY KEY ({key})", f"{value}, seq, 'w1'", 300)
    count, rows = read_ranges(server.url.replace("mariadb", scheme), 2500, keep="n")
    assert count > 3
    assert [(row["kept:n"],) for row in rows] == list(server.execute(f"SELECT n FROM t ORDER BY {key}"))


def test_a_key_whose_values_differ_only_in_case_gives_each_row(server):
    value = "CONCAT(seq DIV 4, ELT(seq % 4 + 1, 'a', 'A', 'ä', 'a '))"
    create(server, "k varchar(9) COLLATE utf8mb4_general_ci, n int, text text, KEY (k)", f"{value}, seq, 'w1'", 300)
    count, rows = read_ranges(server.url, 1000, keep="n", key="k")
    assert count > 8
    assert sorted(row["kept:n"] for row in rows) == list(range(1, 301))


@pytest.mark.parametrize("key", ["id", "name", None])
def test_a_view_gives_each_row_with_a_key_or_none(server, run, recwarn, key):
    create(server, "id int PRIMARY KEY, score double, text text", "seq, seq * 1e-13, 'w1'", 200)
    server.execute("CREATE VIEW `a %s` AS SELECT *, MD5(id) AS name FROM t")
    rows = read_rows(run(server.url, table="a %s", key=key, keep="score", partition_size="4KB"))
    assert sorted(row["score"] for row in rows) == [n * 1e-13 for n in range(1, 201)]
    assert any("no primary key" in str(warning.message) for warning in recwarn) == (key is None)


def test_workers_agree_with_the_driver_on_an_enum_key_and_a_set_and_name_a_bad_record(server, run):
    columns = "kind enum('z', 'a'), n int, tags set('d', 'c', 'b', 'a'), text blob, PRIMARY KEY (kind, n)"
    create(server, columns, "seq % 2 + 1, seq, 15, 'w1'", 600)
    rows = read_rows(run(server.url, keep=["n", "tags"], partition_size="8KB"))
    assert [(row["n"], row["tags"]) for row in rows] == [(n, "d,c,b,a") for n in (*range(2, 601, 2), *range(1, 600, 2))]
    server.execute("UPDATE t SET text = 0xFF WHERE n = 7")
    with pytest.raises(InputError, match="kind, n 'a, 7': 'text' is not valid UTF-8"):
        run(server.url, keep=["n", "tags"], partition_size="8KB")


def test_a_change_during_the_run_gives_an_output_of_one_state(server, run, monkeypatch):
    create(server, "id int PRIMARY KEY, text text", "seq, 'w1'", 2000)
    after_partitions(monkeypatch, 2, lambda: server.execute("UPDATE t SET text = 'w2' WHERE id IN (1, 2000)"))
    rows = read_rows(run(server.url, partition_size="6KB"))
    assert [row["input_ids"] for row in rows] == [[6], *[[5]] * 1998, [6]]


LONG = "id int PRIMARY KEY, text text", "seq, REPEAT('w1 ', 3000)", 5000  # 45 MB, which no socket's buffer holds


def sources_of(server):
    query = "SELECT * FROM t ORDER BY id"
    factories = (server.connect, sqlalchemy.create_engine(server.url.replace("mariadb", "mariadb+pymysql")).connect)
    return [server.url, *(tokenmill.sql(query, connection) for connection in (server.url, *factories))]


@pytest.mark.parametrize("setting", ["net_write_timeout = 1", "max_statement_time = 1", "sql_select_limit = 4000"])
def test_the_limits_of_the_server_cut_no_slow_reader_off(server, setting):
    create(server, *LONG)
    server.execute(f"SET GLOBAL {setting}")
    with ExitStack() as stack:
        stack.callback(server.execute, f"SET GLOBAL {setting.split()[0]} = DEFAULT")
        table = open_server_table(server.url, Settings.parse({}), stack)
        [whole] = open_server_table(server.url, Settings.parse({}), stack).partitions(10**9, Folder(""))
        readers = [
            (partition.pieces[0].keys.rows for partition in table.partitions(10**6, Folder(""))),
            (batch.size for batch in RecordReader(whole, table.spec, UNLIMITED).raw(0)),
            *(
                (b.size for b in open_source(one, Settings.parse({}), None).stream.batches())
                for one in sources_of(server)
            ),
        ]
        first = [next(reader) for reader in readers]
        connections = server.status("Connections")
        time.sleep(2.5)
        assert [count + sum(reader) for count, reader in zip(first, readers, strict=True)] == [5000] * 6
        assert server.status("Connections") == connections + 1  # none has had to start again


def test_a_dry_run_fetches_a_sample(server, run):
    create(server, *LONG)
    for source in sources_of(server):
        before = server.status("Bytes_sent")
        assert run(source, dry_run=True, keep="id", partition_size="1MB")["sample"]["records"] > 0
        assert server.status("Bytes_sent") - before < 25e6


def test_a_query_goes_on_after_a_lost_connection(server):
    create(server, *LONG)
    for source in sources_of(server):
        batches = open_source(source, Settings.parse({"keep": "id"}), None).stream.batches()
        first = next(batches)
        [[reader]] = server.execute("SELECT max(id) FROM information_schema.processlist WHERE info LIKE '%ORDER_BY%id'")
        server.execute(f"KILL {reader}")
        assert [n for batch in (first, *batches) for n in batch.columns["id"]] == list(range(1, 5001))


@pytest.mark.parametrize(
    ("columns", "values"),
    [
        ("a int, b int", "seq % 3, seq"),
        ("a varchar(9), b char(32)", "'same', MD5(seq)"),
        ("a enum('z', 'm', 'a'), b int", "seq % 3 + 1, seq"),
        ("a date, b int, c int", "'2020-01-01' + INTERVAL seq % 2 DAY, seq % 7, seq"),
    ],
)
def test_a_key_of_several_columns_is_read_in_linear_time(server, columns, values):
    key = "a, b, c" if "c int" in columns else "a, b"
    create(server, f"{columns}, text text, PRIMARY KEY ({key})", f"{values}, 'w1'", 20_000)
    before = server.status("Handler_read_next") + server.status("Handler_read_rnd_next")
    count, rows = read_ranges(server.url, 40_000)
    assert count > 15
    assert len(rows) == 20_000
    assert server.status("Handler_read_next") + server.status("Handler_read_rnd_next") - before < 3 * 20_000


def test_a_password_comes_from_a_file_and_a_wrong_one_is_not_shown(server, tmp_path):
    create(server, "id int PRIMARY KEY, text text", "seq, 'w1'", 3)
    (tmp_path / "my.cnf").write_text(f"[client]\npassword={server.PASSWORD}\n")
    url = f"{server.url.replace(':' + server.PASSWORD, '')}?read_default_file={tmp_path}/my.cnf"
    assert read(url, tmp_path).records == 3
    with pytest.raises(InputError, match=r"^(?!.*cret).*Access denied.*Check the user, the password"):
        read(server.url.replace("s3cret", "secret"), tmp_path)
