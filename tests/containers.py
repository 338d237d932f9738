"""The chart's pods as containers of the real image: bubblewrap for the files, and network namespaces on one bridge."""

import json
import os
import signal
import subprocess
from base64 import b64decode
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kube import TOOLS, environment_of, expand_command, of_kind, pods_in

IMAGE = TOOLS / "image"  # what tests/deploy/build_image.sh has built
STORE, SCHEDULER = "10.88.0.1", "10.88.0.2"  # on the bridge, which has no route to any other network
STORE_URL = f"http://{STORE}:8333"


def ip(*words):
    subprocess.run(["ip", *map(str, words)], check=True)


class Fleet:
    """Starts the pods of some rendered objects. All that it makes ends with `stack`."""

    def __init__(self, folder, objects, secret, stack):
        self._folder, self._objects, self._secret, self._stack = folder, objects, secret, stack
        self._specs, self.addresses = pods_in(objects), {}
        self._hub = self._add_namespace("hub")
        ip("-n", self._hub, "link", "add", "bridge0", "up", "type", "bridge")
        ip("-n", self._hub, "address", "add", f"{STORE}/24", "dev", "bridge0")
        names = [service["metadata"]["name"] for service in of_kind(objects, "Service")]
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{SCHEDULER} {' '.join(names)}\n")

    def connect_store(self, endpoint):
        """Have a server on our loopback answer at STORE_URL. Only a socket file joins the two networks."""
        inner = ["socat", f"TCP-LISTEN:8333,bind={STORE},fork,backlog=256,nodelay", "UNIX-CONNECT:store"]
        outer = ["socat", "UNIX-LISTEN:store,fork,backlog=256", f"TCP:{endpoint.removeprefix('http://')},nodelay"]
        for name, words in {"outer": outer, "inner": ["ip", "netns", "exec", self._hub, *inner]}.items():
            self._stack.enter_context(started(words, {"cwd": self._folder}, self._folder / f"{name}.log"))

    def fetch(self, url):
        """A page's text as the bridge gets it, or None."""
        words = [
            "ip",
            "netns",
            "exec",
            self._hub,
            "curl",
            "--noproxy",
            "*",
            "--silent",
            "--fail",
            "--max-time",
            "9",
            url,
        ]
        done = subprocess.run(words, capture_output=True, text=True)
        return None if done.returncode else done.stdout

    def start(self, role, name, command=None):
        """Start a pod with its own network and its own disk. Its log is `name`/log."""
        spec, folder = self._specs[role], self._folder / name
        [container] = spec["containers"]
        address = self.addresses[name] = SCHEDULER if role == "scheduler" else f"10.88.0.{len(self.addresses) + 10}"
        image = json.loads((IMAGE / "config.json").read_text())["OCIv1"]["config"]
        variables = dict(entry.split("=", 1) for entry in image["Env"]) | {"AWS_EC2_METADATA_DISABLED": "true"}
        variables |= (self._secret if "envFrom" in container else {}) | environment_of(container, name, address)
        user = spec["securityContext"]["runAsUser"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert image["User"] == f"{user}:{user}"
        words = [
            *("ip", "netns", "exec", self._join_bridge(name, address)),
            *("bwrap", "--die-with-parent", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--hostname", name),
            *("--ro-bind", IMAGE / "root", "/", "--ro-bind", self._folder / "hosts", "/etc/hosts"),
            *("--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/dev/shm"),
            *(word for mount in container["volumeMounts"] for word in self._mount(spec, mount, folder, user)),
            *("--chdir", "/", "--clearenv", *(word for item in variables.items() for word in ("--setenv", *item))),
            *("setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--no-new-privs", "--inh-caps=-all"),
            *("env", "--chdir", image["WorkingDir"], *expand_command(command or container["command"], variables)),
        ]
        return self._stack.enter_context(started(words, {}, folder / "log"))

    def _mount(self, spec, mount, folder, user):
        [volume] = [volume for volume in spec["volumes"] if volume["name"] == mount["name"]]
        (place := folder / mount["name"]).mkdir(parents=True)
        os.chown(place, user, user)
        for kind, key, decode in (("ConfigMap", "name", str.encode), ("Secret", "secretName", b64decode)):
            if source := volume.get(kind[0].lower() + kind[1:]):
                [found] = [item for item in of_kind(self._objects, kind) if item["metadata"]["name"] == source[key]]
                for file, text in found["data"].items():
                    (place / file).write_bytes(decode(text))
        # A runtime makes the places to mount on, before it makes the root read-only.
        Path(f"{IMAGE}/root{mount['mountPath']}").mkdir(exist_ok=True)
        (IMAGE / "root/etc/hosts").touch()
        return "--ro-bind" if mount.get("readOnly") else "--bind", place, mount["mountPath"]

    def _add_namespace(self, name):
        ip("netns", "add", namespace := f"tokenmill-{os.getpid()}-{name}")
        self._stack.callback(ip, "netns", "delete", namespace)
        ip("-n", namespace, "link", "set", "lo", "up")
        return namespace

    def _join_bridge(self, name, address):
        namespace, link = self._add_namespace(name), f"pod{len(self.addresses)}"
        ip("-n", self._hub, "link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", namespace)
        ip("-n", self._hub, "link", "set", link, "master", "bridge0", "up")
        ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
        ip("-n", namespace, "link", "set", "eth0", "up")
        return namespace


@contextmanager
def fleet_of(folder, objects, secret, endpoint):
    with ExitStack() as stack:
        fleet = Fleet(folder, objects, secret, stack)
        fleet.connect_store(endpoint)
        yield fleet


@contextmanager
def started(command, options, log):
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True, **options) as process,
    ):
        try:
            yield process
        finally:
            kill(process)


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
