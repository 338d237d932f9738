"""Real servers on loopback: SeaweedFS for S3, a proxy before it that fails on request, PostgreSQL and MariaDB."""

import http.client
import itertools
import json
import os
import select
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import s3fs


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def serving(command, port, log, host="127.0.0.1", **options):
    """A process, once its port answers. It must listen on loopback alone."""
    with (
        log.open("w") as file,
        subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options) as server,
    ):
        try:
            for _ in range(900):
                assert server.poll() is None, log.read_text()[-2000:]
                with suppress(OSError), socket.create_connection((host, port)):
                    break
                time.sleep(0.1)
            links = psutil.Process(server.pid).net_connections()
            assert {link.laddr.ip for link in links if link.status == "LISTEN"} == {host}
            yield server
        finally:
            server.kill()


@contextmanager
def seaweedfs(folder, volume_megabytes=64):
    """Yields the endpoint. It has the buckets `private` and `public`, and takes the environment's dummy keys."""
    keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    identities = [
        {"name": "user", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]},
        {"name": "anonymous", "actions": ["Read:public", "List:public"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.peers=none", "-master.telemetry=false", "-volume.max=100"]
    flags += [
        f"-master.volumeSizeLimitMB={volume_megabytes}",
        "-s3.port.iceberg=0",
        *(f"{name}={port}" for name, port in ports.items()),
    ]
    command = ["weed", "server", "-dir=.", "-s3", "-s3.config=s3.json", *flags]
    with serving(command, ports["-s3.port"], folder / "log", cwd=folder):
        url = f"http://127.0.0.1:{ports['-s3.port']}"
        for name in ("private", "public"):
            s3fs.S3FileSystem(endpoint_url=url).mkdir(name)
        yield url


class Postgres:
    """A server that asks for a password, with its data in a folder of its own."""

    PASSWORD = "s3cret/word"

    def __init__(self, folder, primary=None):
        self._folder, [self.port] = Path(folder), free_ports(1)
        self._programs = Path(
            max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))
        ).parent
        self._options = {"cwd": folder} | ({"user": "nobody"} if os.getuid() == 0 else {})  # it refuses to be root
        self.url = f"postgresql://mill:{self.PASSWORD}@127.0.0.1:{self.port}/postgres"
        if "user" in self._options:
            shutil.chown(folder, "nobody")
        if primary:
            self._run("pg_basebackup", "-d", primary.url.replace("/word", "%2Fword"), "-NRc", "fast", "-D", "data")
            return
        (self._folder / "password").write_text(self.PASSWORD)
        flags = ["--username=mill", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale"]
        self._run("initdb", "--no-sync", *flags, "data")

    def _run(self, program, *words):
        subprocess.run([self._programs / program, *words], check=True, stdout=subprocess.DEVNULL, **self._options)

    def control(self, action):
        settings = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off -c max_wal_size=2GB"
        self._run("pg_ctl", action, "--pgdata=data", "--log=log", "--mode=fast", f"--options={settings}")

    def connect(self):
        import psycopg

        place = {"host": "127.0.0.1", "port": self.port, "dbname": "postgres"}
        return psycopg.connect(user="mill", password=self.PASSWORD, **place)

    def execute(self, statements):
        with self.connect() as connection:
            connection.execute(statements)


@contextmanager
def postgres(primary=None):
    """A server, or a replica that follows one."""
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder, primary)
        server.control("start")
        try:
            yield server
        finally:
            server.control("stop")


class MariaDB:
    """A running server with the database `corpus`."""

    PASSWORD = "s3cret/word"

    def __init__(self, folder, port):
        self.port, self.url = port, f"mariadb://mill:{self.PASSWORD}@127.0.0.1:{port}/corpus"
        self.socket_url = f"mariadb://mill:{self.PASSWORD}@localhost/corpus?unix_socket={folder}/socket"

    def connect(self):
        import pymysql

        place = {"host": "127.0.0.1", "port": self.port, "database": "corpus", "ssl_disabled": True}
        return pymysql.connect(user="mill", password=self.PASSWORD, autocommit=True, **place)

    def execute(self, statements):
        """Returns the rows of the last statement."""
        with self.connect() as connection, connection.cursor() as cursor:
            for statement in statements.split(";"):
                cursor.execute(statement)
            return cursor.fetchall()

    def status(self, name):
        return int(self.execute(f"SHOW GLOBAL STATUS LIKE '{name}'")[0][1])


@contextmanager
def mariadb():
    with tempfile.TemporaryDirectory() as name:
        folder, [port] = Path(name), free_ports(1)
        flags = ["--no-defaults", f"--datadir={folder}/data", "--innodb-log-file-size=16M"]
        flags += ["--innodb-flush-log-at-trx-commit=0", *["--user=root"] * (os.getuid() == 0)]
        subprocess.run(["mariadb-install-db", *flags, "--skip-test-db"], check=True, capture_output=True)
        (folder / "init.sql").write_text(
            "CREATE DATABASE corpus CHARACTER SET utf8mb4;\n"
            f"GRANT ALL ON *.* TO mill@localhost IDENTIFIED BY '{MariaDB.PASSWORD}';\n"
        )
        flags += ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket"]
        program = shutil.which("mariadbd") or "/usr/sbin/mariadbd"
        with serving([program, *flags, f"--init-file={folder}/init.sql"], port, folder / "log"):
            yield MariaDB(folder, port)


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", next(self.server.ports))) as upstream:
            others = {self.request: upstream, upstream: self.request}
            for end in others:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while data := (ready := select.select(list(others), [], [])[0][0]).recv(65536):
                others[ready].sendall(data)


@contextmanager
def load_balancer(ports):
    """Yields a port whose connections go to each of these in turn."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Forward) as balancer:
        balancer.ports, balancer.daemon_threads, balancer.block_on_close = itertools.cycle(ports), True, False
        threading.Thread(target=balancer.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield balancer.server_address[1]
        finally:
            balancer.shutdown()


class _Relay(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        self.close_connection = fault in ("drop", "cut")
        if isinstance(fault, int):
            code = {403: "AccessDenied", 503: "SlowDown"}.get(fault, "InternalError")
            error = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            self.answer(fault, [("Content-Length", len(error))], b"" if self.command == "HEAD" else error)
        elif fault != "drop":
            upstream = http.client.HTTPConnection(self.server.upstream)
            try:
                headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
                upstream.request(self.command, self.path, body, headers)
                reply = upstream.getresponse()
                data = reply.read()
            finally:
                upstream.close()
            headers = [(name, value) for name, value in reply.getheaders() if name != "Transfer-Encoding"]
            headers += [("Content-Length", len(data))] * (reply.getheader("Content-Length") is None)
            self.answer(reply.status, headers, data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 256  # a client opens many connections at once, and one that is dropped waits for a second


@contextmanager
def faulty_proxy(endpoint):
    """Set its `fault(method, path)` to return a status, "drop" for the connection, "cut" for the body, or None."""
    with _Proxy(("127.0.0.1", 0), _Relay) as proxy:
        proxy.upstream, proxy.url = endpoint.removeprefix("http://"), f"http://127.0.0.1:{proxy.server_port}"
        proxy.fault, proxy.handle_error, proxy.block_on_close = lambda *_: None, lambda *_: None, False
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
