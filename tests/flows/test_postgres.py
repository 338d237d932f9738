"""Tables and queries from a real PostgreSQL."""

import pytest
from databases import after_partitions, check_job_3
from servers import postgres
from support import WORDS, cli, read, read_rows, shard_bytes

import tokenmill
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.pipeline.spec import build_record_spec
from tokenmill.tasks.sources.sql import ranges
from tokenmill.tasks.sources.sql.query import read as read_query

pytestmark = pytest.mark.services

ROWS = 3000
SMALL = {"table": "documents", "keep": "id", "partition_size": "8KB"}


@pytest.fixture(scope="module")
def server():
    with postgres() as server:
        yield server


@pytest.fixture
def url(server):
    server.execute(f"""
        DROP SCHEMA public CASCADE; CREATE SCHEMA public;
        CREATE TABLE documents (id bigint PRIMARY KEY, text text);
        INSERT INTO documents SELECT 2 * n, '{WORDS[1]}' FROM generate_series(1, {ROWS}) n
    """)
    return server.url


def texts_by_id(data):
    rows = read_rows(data)
    assert [row["id"] for row in rows] == sorted({row["id"] for row in rows})
    return {row["id"]: row["input_ids"] for row in rows}


CHANGE = f"""
    UPDATE documents SET text = '{WORDS[2]}' WHERE id IN (2, {2 * ROWS});
    DELETE FROM documents WHERE id = 4;
    INSERT INTO documents VALUES ({ROWS + 1}, '{WORDS[3]}')
"""


def test_job_3_gives_the_ids_that_it_gives_from_sqlite(server, url, run, tmp_path):
    check_job_3(server, run, tmp_path)


def test_a_transaction_during_the_run_is_out_as_a_whole_and_a_rerun_redoes_its_ranges(
    server, url, run, tmp_path, monkeypatch
):
    before = texts_by_id(run(url, output=tmp_path / "before", **SMALL))
    after_partitions(monkeypatch, 2, lambda: server.execute(CHANGE))
    assert texts_by_id(run(url, **SMALL)) == before
    again = run(url, **SMALL)
    after = texts_by_id(again)
    assert {key for key in before | after if before.get(key) != after.get(key)} == {2, 4, ROWS + 1, 2 * ROWS}
    assert 3 <= again.summary["partitions"] - again.summary["partitions_reused"] <= 5 < again.summary["partitions"] / 2
    run(url, output=tmp_path / "fresh", **SMALL)
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "fresh")


@pytest.mark.parametrize("is_scanning", [False, True])
def test_after_a_restart_the_run_takes_a_new_snapshot(server, url, run, tmp_path, monkeypatch, is_scanning):
    def restart():
        server.execute(CHANGE)
        server.control("restart")

    monkeypatch.setattr(ranges, "DIGESTS_AT_ONCE", 50 if is_scanning else ROWS + 1)
    after_partitions(monkeypatch, 6, restart)
    data = run(url, overwrite=True, **SMALL)
    assert data.summary["partitions_reused"] >= 3
    assert texts_by_id(data).keys() == {*range(2, 2 * ROWS + 1, 2), ROWS + 1} - {4}
    run(url, output=tmp_path / "fresh", **SMALL)
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "fresh")


@pytest.mark.parametrize("is_factory", [False, True])
def test_a_query_goes_on_after_a_lost_connection(server, url, is_factory):
    query = "SELECT n || repeat(' a', 200) AS text FROM generate_series(1, 9000) n"
    source = tokenmill.sql(query, server.connect if is_factory else url)
    parts = read_query(source, build_record_spec(Settings.parse({}), keeps_empty=False).request)
    first = next(parts)
    server.control("restart")
    numbers = [int(text.split()[0]) for part in (first, *parts) for text in part["text"]]
    assert len(first["text"]) < 9000
    assert numbers == list(range(1, 9001))


def test_keys_of_any_kind_and_names_that_need_quotes(server, url, run, tmp_path):
    server.execute(f"""
        CREATE SCHEMA IF NOT EXISTS "my data"; DROP TABLE IF EXISTS "my data"."a""b; %s";
        CREATE TABLE "my data"."a""b; %s" AS SELECT n, md5(n::text)::uuid AS uid, date '2020-01-01' + n % 9 AS day,
            jsonb_build_object('body', '{WORDS[1]}') AS "x%y" FROM generate_series(1, 500) n;
        ALTER TABLE "my data"."a""b; %s" ADD PRIMARY KEY (day, uid)
    """)
    settings = {
        "table": 'my data.A"b; %s',
        "text": "x%y.body",
        "keep": ["n", "uid", "_source"],
        "partition_size": "4KB",
    }
    for key in (None, "uid"):
        data = run(url, key=key, output=tmp_path / str(key), **settings)
        rows = read_rows(data)
        assert data.summary["partitions"] > 3
        assert sorted(row["n"] for row in rows) == list(range(1, 501))
        assert [row["_source"].rpartition(":")[2] for row in rows] == [f"row {n}" for n in range(1, 501)]
    assert [row["uid"] for row in rows] == sorted(row["uid"] for row in rows)


def test_a_view_labels_a_limit_training_and_a_stream(server, url, run, client, tmp_path):
    server.execute("CREATE VIEW marked AS SELECT *, id % 3 AS class FROM documents")
    with pytest.warns(UserWarning, match="no primary key"):
        assert len(run(url, table="marked", output=tmp_path / "view")) == ROWS
    run(url, **SMALL)
    settings = SMALL | {"table": "marked", "key": "id", "label": "class", "limit": 700}
    rows = read_rows(run(url, output=tmp_path / "labels", **settings))
    assert [(row["id"], row["labels"]) for row in rows] == [(n, n % 3) for n in range(2, 1401, 2)]
    assert run(url, dry_run=True, **SMALL)["sample"]["records"] > 0
    assert tokenmill.read(url, table="documents").count().compute(scheduler="sync") == ROWS
    trained = tokenmill.train(
        url, table="documents", vocab_size=257, output=tmp_path / "tok", client=client, quiet=True
    )
    assert trained.get_vocab_size() == 257


def test_a_bad_record_is_named_by_its_key_and_a_long_one_is_never_fetched(server, url, run):
    server.execute("UPDATE documents SET text = repeat(repeat('a', 1024), 262145) WHERE id = 10")
    with pytest.raises(InputError, match=r"/postgres, id 10: the record is over the limit"):
        run(url, **SMALL)
    with pytest.warns(UserWarning, match="Skipped 1 bad record"):
        assert len(texts_by_id(run(url, on_bad_record="skip", **SMALL))) == ROWS - 1


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (("s3cret", "wrong"), {}, "password authentication failed.*Check the user, the password"),
        (("s3cret", "s3@cret"), {}, "%40"),
        (("/postgres", "/nothing"), {}, '"nothing" does not exist'),
        (("postgresql", "postgresql+pg8000"), {}, "needs the driver pg8000.*pip install pg8000"),
        (("postgresql", "postgresql+nothing"), {}, "does not know"),
        ((), {"table": "document"}, "Did you mean 'documents'"),
        ((), {"text": "body"}, "no column 'body'"),
        ((), {"key": "text"}, "holds 'w1' twice"),
        ((), {"key": "di"}, "no column 'di'"),
        ((), {"query": "SELECT nothing"}, "Check the query"),
        ((), {"query": "SELECT 1", "key": "id"}, "`key` is for a table"),
        ((), {"delimiter": ";"}, "`delimiter` is for csv"),
    ],
)
def test_bad_input_gets_a_remedy_and_shows_no_password(url, run, change, settings, message):
    with pytest.raises(InputError, match=message) as caught:
        run(url.replace(*change) if change else url, **settings)
    assert "cret" not in str(caught.value)
    assert "/word" not in str(caught.value)


def test_a_table_that_the_user_may_not_read_is_bad_input(server, url, run):
    server.execute(f"CREATE ROLE guest LOGIN PASSWORD '{server.PASSWORD}'; GRANT USAGE ON SCHEMA public TO guest")
    with pytest.raises(InputError, match=r"permission denied.*'documents' of postgresql://127.*SELECT privilege"):
        run(url.replace("mill:", "guest:"))


def test_the_password_is_in_no_file_and_no_log(url, words_json, tmp_path):
    job = tmp_path / "in/job.yaml"
    job.parent.mkdir()
    step = f"{{input: '{url}?password=s3cret%2Fword', tokenizer: {words_json}, label: id, output: {tmp_path}/ids}}"
    job.write_text(f"workers: 1\nsteps:\n  - tokenize: {step}")
    done = cli("run", job, "--json", check=True)
    files = [path.read_bytes() for path in (tmp_path / "ids").rglob("*") if path.is_file()]
    assert any(b"postgresql://127.0.0.1" in content for content in files)
    assert not any(b"s3cret" in content for content in (*files, (done.stdout + done.stderr).encode()))


def test_a_url_is_the_only_input(url, lines_file):
    with pytest.raises(InputError, match="only input"):
        read([lines_file, url])
