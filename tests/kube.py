"""A real API server on loopback, the chart's objects, and their containers run as plain processes."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import yaml
from servers import free_ports, serving

ROOT = Path(__file__).parents[1]
CHART = ROOT / "deploy/chart"
TOOLS = Path(os.environ.get("DEPLOY_TOOLS") or ROOT / ".deploy")  # what `make test-deploy` installs
NAMESPACE = "mill"


def helm(folder, *words, values):
    (folder / "values.json").write_text(json.dumps(values))
    command = ["helm", *map(str, words), "--namespace", NAMESPACE, "--values", folder / "values.json"]
    return subprocess.run(command, capture_output=True, text=True)


def render(folder, release="nightly", **values):
    done = helm(folder, "template", release, CHART, values={"job": "steps: []"} | values)
    assert done.returncode == 0, done.stderr
    return list(filter(None, yaml.safe_load_all(done.stdout)))


def of_kind(objects, kind):
    return [item for item in objects if item["kind"] == kind]


def pods_in(objects):
    """Every pod spec by its container's name, wherever it is embedded."""
    found = {}

    def visit(value):
        if isinstance(value, dict) and "containers" in value:
            found[value["containers"][0]["name"]] = value
        elif isinstance(value, dict) and "workflowSpec" in value:
            flow = value["workflowSpec"]
            container = flow["templates"][0]["container"]
            own = ("entrypoint", "templates", "podMetadata", "podSpecPatch")
            spec = {key: item for key, item in flow.items() if key not in own} | json.loads(flow["podSpecPatch"])
            name = flow["podMetadata"]["labels"]["app.kubernetes.io/component"]
            visit(spec | {"restartPolicy": "Never", "containers": [{"name": name, **container}]})
        elif isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                visit(json.loads(item) if key == "daskjob.json" else item)

    visit(objects)
    return found


@contextmanager
def api_server(folder):
    client, peer, port = free_ports(3)
    etcd = [
        "etcd",
        "--data-dir",
        folder / "etcd",
        "--unsafe-no-fsync",
        "--listen-peer-urls",
        f"http://127.0.0.1:{peer}",
    ]
    etcd += [f"--{name}-client-urls=http://127.0.0.1:{client}" for name in ("listen", "advertise")]
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    (folder / "tokens").write_text("dummy,admin,1,system:masters\n")
    flags = {
        "etcd-servers": f"http://127.0.0.1:{client}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "cert-dir": folder,
        "token-auth-file": folder / "tokens",
        "authorization-mode": "RBAC",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": folder / "key",
        "service-account-signing-key-file": folder / "key",
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",  # a dry run's pod names an account that was not stored
    }
    authority, config = folder / "apiserver.crt", folder / "kubeconfig"
    place = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(authority)}
    context = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
    entries = {"cluster": place, "user": {"token": "dummy"}, "context": context}
    config.write_text(
        json.dumps({"current-context": "test"} | {f"{key}s": [{"name": "test", key: entries[key]}] for key in entries})
    )
    config.chmod(0o600)

    def kubectl(*words, objects=None, check=True):
        text = objects and yaml.safe_dump_all(objects)
        command = ["kubectl", "--kubeconfig", config, "--cache-dir", folder / "cache", *map(str, words)]
        done = subprocess.run(command + ["--filename", "-"] * bool(text), input=text, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done

    server = ["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
    with serving(etcd, client, folder / "etcd.log"), serving(server, port, folder / "server.log"):
        while kubectl("get", "--raw", "/readyz", check=False).returncode:
            time.sleep(0.3)
        yield SimpleNamespace(kubectl=kubectl, config=config, port=port, authority=authority)


def environment_of(container, name, address, mapped=str):
    """The variables that a kubelet would give the container of a pod with this name and address."""
    fields = {"status.podIP": address, "metadata.name": name, "metadata.uid": f"uid-{name}"}
    return {
        entry["name"]: mapped(entry["value"])
        if "value" in entry
        else fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
        for entry in container["env"]
    }


def expand_command(words, variables):
    return [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word) for word in words]


def container_of(spec, folder, address, files, *, hosts=(), env=()):
    """The command and the options that run a pod's container as a process, as far as a kubelet's work can be copied.

    The pod's address is one of loopback, and stands in for 0.0.0.0. Its mounts become folders of its own.
    """
    [container] = spec["containers"]
    places = {mount["mountPath"]: folder / mount["name"] for mount in container["volumeMounts"]}
    for place in (*places.values(), folder / "work"):
        place.mkdir(parents=True)
    for name, text in files.items():
        (folder / "files" / name).write_text(text)

    def mapped(text):
        for old, new in {**places, "0.0.0.0": address, **dict(hosts)}.items():
            text = re.sub(rf"(?<![\w-]){re.escape(old)}(?![\w-])", str(new), text)
        return text

    variables = dict(env) | environment_of(container, folder.name, address, mapped)
    command = expand_command(map(mapped, container["command"]), variables)
    image = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "TOKENMILL_CACHE": str(TOOLS / "kernels")}
    image |= {name: os.environ[name] for name in ("PYTHONPATH", "AWS_EC2_METADATA_DISABLED") if name in os.environ}
    return command, {"cwd": folder / "work", "env": image | variables}
