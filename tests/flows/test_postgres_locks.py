"""Nobody waits long behind our readers of a PostgreSQL table, and an address may have several servers behind it."""

import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
from databases import after_partitions
from servers import load_balancer, postgres
from support import command, read_rows, word_tokenizer

import tokenmill
from tokenmill.flows.monitor.progress import Progress
from tokenmill.tasks.common.errors import InputChanged, InputError
from tokenmill.tasks.common.memory import UNLIMITED
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.reader import RecordReader
from tokenmill.tasks.pipeline.source import open_server_table
from tokenmill.tasks.sources.sql import ranges

pytestmark = pytest.mark.services

ROWS = 2000
SMALL = {"table": "documents", "keep": "id", "partition_size": "6KB"}
PLAIN = "CREATE TABLE documents (id bigint PRIMARY KEY, text text)"
PARTITIONED = """
    CREATE TABLE documents (id bigint PRIMARY KEY, text text) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF documents FOR VALUES FROM (0) TO (1001);
    CREATE TABLE high PARTITION OF documents DEFAULT
"""
VIEW = "CREATE TABLE base (id bigint PRIMARY KEY, text text); CREATE VIEW documents AS SELECT * FROM base"
REWRITE = "ALTER TABLE {} ALTER text TYPE varchar(9) USING 'w2'"
W1, W2 = [5], [6]  # the ids of those words


@pytest.fixture(scope="module")
def server():
    with postgres() as server:
        server.execute(f"CREATE ROLE reader LOGIN PASSWORD '{server.PASSWORD}'")
        yield server


@pytest.fixture
def said(monkeypatch):
    lines, init = [], Progress.__init__
    monkeypatch.setattr(Progress, "__init__", lambda self, meter, say: init(self, meter, say=lines.append))
    return lines


def create(server, schema=PLAIN, rows=ROWS):
    server.execute(f"""
        DROP SCHEMA public CASCADE; CREATE SCHEMA public; {schema};
        INSERT INTO documents SELECT n, 'w1' FROM generate_series(1, {rows}) n
    """)


def ask(server, statement):
    """Run a statement that fails if it waits over 10 s for a lock."""
    with server.connect() as connection:
        connection.autocommit = True
        connection.execute("SET lock_timeout = '10s'")
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def with_a_query_behind(server, statement):
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ask, server, statement)
        wait_until(lambda: first.done() or ask(server, "SELECT count(*) FROM pg_locks WHERE NOT granted"))
        ask(server, "SELECT count(*) FROM documents")
        first.result()


def state_of(server):
    with server.connect() as connection:
        rows = connection.execute("SELECT id, text FROM documents ORDER BY id")
        return [(key, {"w1": W1, "w2": W2}[text]) for key, text in rows]


def pairs_of(data):
    return [(row["id"], row["input_ids"]) for row in read_rows(data)]


@pytest.mark.parametrize(
    ("schema", "statement", "is_scanning"),
    [
        (PLAIN, "ALTER TABLE documents ADD note text; UPDATE documents SET text = 'w2'", False),
        (PLAIN, REWRITE.format("documents"), True),
        (PLAIN, "TRUNCATE documents; INSERT INTO documents SELECT n, 'w2' FROM generate_series(5, 900) n", False),
        (PLAIN, "VACUUM FULL documents", False),
        (PLAIN, "CREATE INDEX CONCURRENTLY ON documents (text)", False),
        (PARTITIONED, "LOCK TABLE high; TRUNCATE high", False),
        (VIEW, "CREATE OR REPLACE VIEW documents AS SELECT id, 'w2' AS text FROM base", True),
    ],
    ids=["alter", "rewrite", "truncate", "vacuum", "index", "partition", "view"],
)
def test_a_lock_taker_and_a_query_behind_it_finish_and_the_output_is_of_one_state(
    server, run, said, monkeypatch, schema, statement, is_scanning
):
    create(server, schema)
    monkeypatch.setattr(ranges, "DIGESTS_AT_ONCE", 50 if is_scanning else ROWS + 1)
    after_partitions(monkeypatch, 2, lambda: with_a_query_behind(server, statement))
    server.execute("GRANT USAGE ON SCHEMA public TO reader; GRANT SELECT (id, text) ON documents TO reader")
    assert pairs_of(run(server.url.replace("mill:", "reader:"), key="id", **SMALL)) == state_of(server)
    [restart] = [line for line in said if "Starting over" in line]
    assert restart.startswith("Another session needed a lock on postgresql://127.0.0.1")
    wait_until(lambda: not ask(server, "SELECT count(*) FROM pg_stat_activity WHERE query LIKE E'\\nDO%'"))


def test_a_dropped_column_stops_the_run_as_bad_input(server, run, monkeypatch):
    create(server)
    after_partitions(monkeypatch, 2, lambda: ask(server, "ALTER TABLE documents RENAME text TO body"))
    with pytest.raises(InputError, match="no column 'text'"):
        run(server.url, **SMALL)


def test_a_run_that_starts_during_a_rewrite_reads_what_that_leaves(server, run):
    create(server, PARTITIONED)
    with ThreadPoolExecutor(1) as pool, server.connect() as writer:
        writer.execute("TRUNCATE high; INSERT INTO high VALUES (5000, 'w2')")
        data = pool.submit(run, server.url, **SMALL)
        wait_until(lambda: data.done() or ask(server, "SELECT count(*) FROM pg_locks WHERE NOT granted"))
        writer.commit()
        assert pairs_of(data.result()) == [*((n, W1) for n in range(1, 1001)), (5000, W2)]


def test_a_snapshot_from_just_before_a_rewrite_is_not_used(server, monkeypatch):
    def begin_and_lose_the_race(connection):
        begin(connection)
        connection.exec_driver_sql("SELECT 1")
        ask(server, "TRUNCATE documents; INSERT INTO documents VALUES (1, 'w2')")

    create(server)
    begin = ranges.begin_read_transaction
    monkeypatch.setattr(ranges, "begin_read_transaction", begin_and_lose_the_race)
    with pytest.raises(InputChanged, match="rewritten as the run began"), ExitStack() as stack:
        open_server_table(server.url, Settings.parse({}), stack)


def test_a_worker_in_the_middle_of_a_range_lets_go_though_the_first_watch_was_cut_off(server):
    watches = "FROM pg_stat_activity WHERE query LIKE E'\\nDO%'"
    create(server, rows=40_000)
    with ExitStack() as stack:
        source = open_server_table(server.url, Settings.parse({}), stack)
        batches = RecordReader(next(source.partitions(10**8, Folder(""))), source.spec, UNLIMITED).raw(0)
        assert next(batches).size < 40_000
        wait_until(lambda: ask(server, f"SELECT count(*) {watches}") == 1)
        assert ask(server, f"SELECT pg_terminate_backend(pid) {watches}")
        with_a_query_behind(server, REWRITE.format("documents"))
        batches.close()


def test_a_suspended_run_lets_go(server, words_json, out):
    create(server)
    holds_lock = "SELECT count(*) FROM pg_locks WHERE relation = 'documents'::regclass"
    words = command("tokenize", server.url, "--keep=id", "--tokenizer", words_json, "--output", out, "--workers=1")
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: process.poll() is not None or ask(server, holds_lock))
        process.send_signal(signal.SIGSTOP)
        try:
            with_a_query_behind(server, REWRITE.format("documents"))
        finally:
            process.send_signal(signal.SIGCONT)
        log = process.communicate()[1]
    assert process.returncode == 0, log
    assert pairs_of(tokenmill.open(out)) == [(n, W2) for n in range(1, ROWS + 1)]


@pytest.mark.parametrize("schema", [PLAIN, PLAIN.replace("PRIMARY KEY", "")], ids=["key", "no key"])
def test_a_table_that_is_read_through_one_cursor_lets_go_each_time_and_goes_on(server, schema):
    def alter_between(records):
        for number, record in enumerate(records):
            if number in (0, 17_000, 34_000):
                with_a_query_behind(server, f"ALTER TABLE documents ADD c{number} integer")
            yield record["id"]

    create(server, schema, rows=55_000)
    records = tokenmill.read(server.url, table="documents", keep="id")
    assert records.map_partitions(alter_between).compute(scheduler="sync") == list(range(1, 55_001))


def test_a_stream_that_waits_for_its_model_lets_go(server):
    create(server, rows=200_000)
    batches = iter(tokenmill.stream(server.url, table="documents", tokenizer=word_tokenizer(), batch_size=1000))
    count = len(next(batches)["input_ids"])
    assert ask(server, "SELECT count(*) FROM pg_locks WHERE relation = 'documents'::regclass")
    with_a_query_behind(server, "ALTER TABLE documents ADD note text")
    assert count + sum(len(batch["input_ids"]) for batch in batches) == 200_000


def test_a_query_says_at_the_start_that_it_holds_its_locks(server, run, said, tmp_path, caplog):
    create(server, rows=10)
    query = "SELECT * FROM documents ORDER BY id"
    run(server.url, output=tmp_path / "table")
    assert not any("holds its locks" in line for line in said)
    for number, (source, settings) in enumerate(
        [(server.url, {"query": query}), (tokenmill.sql(query, server.url), {})]
    ):
        said.clear()
        run(source, output=tmp_path / str(number), **settings)
        assert "holds its locks" in said[0]
    tokenmill.stream(server.url, query=query, tokenizer=word_tokenizer())
    assert "holds its locks" in caplog.text


@pytest.fixture(scope="module")
def replicas(server):
    with postgres(server) as one, postgres(server) as other:
        yield one, other


def catch_up(server, *replicas):
    place = ask(server, "SELECT pg_current_wal_lsn()::text")
    wait_until(lambda: all(ask(one, f"SELECT pg_last_wal_replay_lsn() >= '{place}'") for one in replicas))


@pytest.mark.parametrize("kind", ["two replicas", "with the primary", "one lags", "busy", "alter"])
def test_one_address_in_front_of_several_servers(server, replicas, run, said, monkeypatch, kind):
    def change(statement):
        ask(server, statement)
        catch_up(server, *replicas)

    def alter():
        ask(server, REWRITE.format("documents"))
        for replica in replicas:  # there the lock is taken by the process that replays the log
            wait_until(lambda replica=replica: ask(replica, "SELECT min(text) FROM documents") == "w2")

    create(server)
    catch_up(server, *replicas)
    members = [server, *replicas] if kind == "with the primary" else replicas
    with ExitStack() as stack:
        if kind == "one lags":
            ask(replicas[1], "SELECT pg_wal_replay_pause()")
            stack.callback(ask, replicas[1], "SELECT pg_wal_replay_resume()")
            ask(server, "UPDATE documents SET text = 'w2' WHERE id % 100 = 0")
            catch_up(server, replicas[0])
        expected = state_of(server)
        if kind == "busy":
            after_partitions(monkeypatch, 2, lambda: change("UPDATE documents SET text = 'w2'"))
        if kind == "alter":
            after_partitions(monkeypatch, 2, alter)
        port = stack.enter_context(load_balancer([one.port for one in members]))
        data = run(server.url.replace(str(server.port), str(port)), **SMALL)
    assert sum("Starting over" in line for line in said) == (kind == "alter"), said
    assert pairs_of(data) == (state_of(server) if kind == "alter" else expected)


def test_a_range_on_another_server_is_read_there_only_if_its_checksum_is_the_same(server, replicas):
    def count(partition):
        [piece] = partition.pieces
        moved = replace(partition, pieces=(replace(piece, file=replace(piece.file, url=replicas[1].url)),))
        return sum(map(len, RecordReader(moved, source.spec, UNLIMITED).batches()))

    create(server)
    catch_up(server, *replicas)
    with ExitStack() as stack:
        source = open_server_table(replicas[0].url, Settings.parse({}), stack)
        first, *others = source.partitions(20_000, Folder(""))
        ask(server, "UPDATE documents SET text = 'w2' WHERE id = 1")
        catch_up(server, *replicas)
        assert sum(map(count, others)) == ROWS - first.pieces[0].keys.rows > 0
        with pytest.raises(InputChanged, match="changed while it was read"):
            count(first)
