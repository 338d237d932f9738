"""Every mode of the chart, against a real API server. No pod runs."""

import json
import subprocess
import sys
from contextlib import ExitStack
from itertools import product

import pytest
import yaml
from distributed import Event, LocalCluster, Worker
from kube import CHART, NAMESPACE, TOOLS, api_server, container_of, helm, of_kind, pods_in, render
from processes import wait_for
from support import command

from tokenmill.flows.runtime.local import CONFIG

pytestmark = pytest.mark.deploy

SCHEDULES = {"once": {}, **{kind: {"cron": "0 2 * * *", "kind": kind} for kind in ("CronJob", "CronWorkflow")}}
MODES = list(product(("single", "cluster", "adaptive", "operator"), SCHEDULES))
EVERYTHING = {
    "deadlineSeconds": 3_000_000,
    "image": {"repository": "example.test/tokenmill", "tag": "7", "pullSecrets": ["pull"]},
    "driver": {"cpu": 1.5, "memory": "2.5G"},
    "workers": {"count": 40, "cpu": "900m", "memory": "1536Mi", "nodeSelector": {"pool": "spot"}},
    "spill": {"size": "1Ti", "storageClass": "fast"},
    "credentials": {"secret": "keys"},
    "serviceAccount": {"name": "own", "annotations": {"eks.amazonaws.com/role-arn": "arn"}},
    "env": {"DATA": "s3://bucket", "VOCAB_SIZE": 1_000_000, "TMPDIR": "/data/tmp"},
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "corpus"}}],
    "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    "workingDir": "/data",
    "networkPolicy": {"monitoring": [{"namespaceSelector": {"matchLabels": {"name": "prometheus"}}}]},
    "podAnnotations": {"a": "b"},
    "podLabels": {"azure.workload.identity/use": "true"},
    "nodeSelector": {"pool": "steady"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "affinity": {"podAffinity": {}},
}
# Argo's own definition comes in no package, so this one takes anything, and the models in `hera` check the fields.
ARGO = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: cronworkflows.argoproj.io}
spec:
  group: argoproj.io
  scope: Namespaced
  names: {kind: CronWorkflow, plural: cronworkflows}
  versions:
    - {name: v1alpha1, served: true, storage: true,
       schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
"""
CHANGE_IMAGE = """
import pathlib, sys
sys.dont_write_bytecode = True  # into the chart
from tokenmill_kube import Api
change = {"spec": {"containers": [{"name": "worker", "image": "other"}]}}
Api(pathlib.Path(sys.argv[1])).call("PATCH", "pods", sys.argv[2], change)
"""
THROUGH_HERA = """
import json, sys
from hera.workflows.models import CronWorkflow
print(CronWorkflow.model_validate(json.load(sys.stdin)).model_dump_json(by_alias=True, exclude_unset=True))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        [definition] = TOOLS.glob("dask/dask_kubernetes/operator/deployment/helm/*/crds/daskjob.yaml")
        server.kubectl("create", objects=[yaml.safe_load(definition.read_text()), yaml.safe_load(ARGO)])
        wait_for(lambda: not server.kubectl("get", "daskjobs,cronworkflows", check=False).returncode)
        server.kubectl("create", "namespace", NAMESPACE)
        levels = [f"pod-security.kubernetes.io/{what}=restricted" for what in ("enforce", "warn")]
        server.kubectl("label", "namespace", NAMESPACE, *levels)
        yield server


def dry_run(server, objects, **options):
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    return server.kubectl("create", *flags, objects=objects, **options)


def as_pods(specs):
    return [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": specs[name]} for name in specs]


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
@pytest.mark.parametrize(("mode", "schedule"), MODES)
def test_the_server_takes_every_object_and_every_embedded_pod(server, tmp_path, mode, schedule, values):
    release = "a-release-with-the-longest-name-that-helm-allows-it-1" if values else "nightly"
    tls = {"secret": "dask" if values and mode in ("cluster", "adaptive") else ""}
    objects = render(tmp_path, release, mode=mode, schedule=SCHEDULES[schedule], tls=tls, **values)
    pods, submits = pods_in(objects), mode == "operator" and schedule != "once"
    assert pods.keys() == {
        "driver",
        *["scheduler", "worker"] * (mode != "single"),
        *["submit"] * submits,
        *["scaler"] * (mode == "adaptive"),
    }
    pools = {name: pod.get("nodeSelector", {}).get("pool") for name, pod in pods.items()}
    assert not values or pools == {name: "spot" if name == "worker" else "steady" for name in pods}
    embedded = [json.loads(of_kind(objects, "ConfigMap")[0]["data"]["daskjob.json"])] if submits else []
    dry_run(server, [*objects, *embedded, *as_pods(pods)])

    for flow in of_kind(objects, "CronWorkflow"):
        command = [TOOLS / "venv/bin/python", "-c", THROUGH_HERA]
        assert json.loads(subprocess.check_output(command, input=json.dumps(flow), text=True)) == flow
    text = json.dumps(objects)
    assert not any(word in text for word in ("NodePort", "LoadBalancer", "hostPort", "hostNetwork", '"Ingress",'))
    assert [rule.get("ports") for rule in of_kind(objects, "NetworkPolicy")[0]["spec"]["ingress"]] == [
        None,
        *[[{"port": 8787, "protocol": "TCP"}]] * bool(values),
    ]


@pytest.mark.parametrize(("mode", "role"), [("adaptive", "scaler"), ("operator", "submit")])
def test_the_charts_own_scripts_have_no_file_of_the_users_beside_them(tmp_path, mode, role):
    objects = render(tmp_path, mode=mode, schedule=SCHEDULES["CronJob"], code={"email": "pass"})
    pod, [files] = pods_in(objects)[role], of_kind(objects, "ConfigMap")
    mounted = {item["key"] for item in pod["volumes"][0]["configMap"]["items"]}
    named = {word.rpartition("/")[2] for word in pod["containers"][0]["command"] if word.startswith("/etc/")}
    assert mounted == {*named, "tokenmill_kube.py"} < files["data"].keys()


def test_the_dry_run_can_fail(server, tmp_path):
    pods = pods_in(render(tmp_path, mode="operator", volumeMounts=[{"name": "missing", "mountPath": "/x"}]))
    assert "Not found" in dry_run(server, as_pods(pods), check=False).stderr


@pytest.mark.parametrize("mode", ["single", "cluster", "operator"])
def test_a_release_installs_upgrades_and_goes(server, tmp_path, mode):
    for job in ("steps: [a]", "steps: [b]"):
        words = ["upgrade", "--install", mode, CHART, "--kubeconfig", server.config]
        done = helm(tmp_path, *words, values={"job": job, "mode": mode, "workers": {"count": len(job)}})
        assert done.returncode == 0, done.stderr
    runs = ["get", "jobs,daskjobs", "--output", "name", "--selector", f"app.kubernetes.io/instance={mode}"]
    assert server.kubectl(*runs).stdout.split("/")[1] == f"{mode}-tokenmill-2\n"
    subprocess.run(["helm", "uninstall", mode, "--namespace", NAMESPACE, "--kubeconfig", server.config], check=True)
    assert not server.kubectl(*runs).stdout


def test_certificates_outlive_upgrades_and_pods_roll_when_what_they_read_changes(server, tmp_path):
    values = {"job": "steps: [a]", "mode": "adaptive", "code": {"clean": "A = 1"}}

    def get(kind):
        found = server.kubectl("get", kind, "--selector", "app.kubernetes.io/instance=rolling", "--output", "json")
        return {item["metadata"]["name"].rpartition("-")[2]: item for item in json.loads(found.stdout)["items"]}

    def rolled(**changes):
        values.update(changes)
        before = get("deployments")
        done = helm(tmp_path, "upgrade", "--install", "rolling", CHART, "--kubeconfig", server.config, values=values)
        assert done.returncode == 0, done.stderr
        after = get("deployments")
        return {role for role in before if before[role]["spec"]["template"] != after[role]["spec"]["template"]}

    rolled()
    first = get("secrets")["tls"]["data"]
    assert first.keys() == {"ca.crt", "tls.crt", "tls.key"}
    assert rolled(retries=2) == set()
    assert rolled(job="steps: [b]") == rolled(code={"clean": "A = 2"}) == {"worker"}
    assert get("secrets")["tls"]["data"] == first

    server.kubectl("delete", "secret", "rolling-tokenmill-tls")
    assert rolled() == {"scheduler", "worker"}
    assert get("secrets")["tls"]["data"] != first
    assert rolled() == set()

    server.kubectl("create", "secret", "generic", "own", "--from-literal", "tls.crt=old")
    assert (rolled(tls={"secret": "own"}), get("secrets")) == ({"scheduler", "worker"}, {})
    server.kubectl("patch", "secret", "own", "--patch", json.dumps({"stringData": {"tls.crt": "new"}}))
    assert rolled() == {"scheduler", "worker"}


def test_limits_follow_from_the_pods_and_dask_is_set_as_it_is_locally(tmp_path):
    objects = render(tmp_path, mode="cluster", driver={"memory": "2G"}, workers={"memory": "1.5Gi"})
    commands = {name: pod["containers"][0]["command"] for name, pod in pods_in(objects).items()}
    assert "--memory=1800000000" in commands["driver"]
    assert f"--memory-limit={int(1.5 * 2**30 * 0.9 - 1e8)}" in commands["worker"]
    of_local_cluster = ("distributed.deploy.lost-worker-timeout", "distributed.worker.multiprocessing-method")
    shared = {name: value for name, value in CONFIG.items() if name not in of_local_cluster}
    for name, value in (shared | {"distributed.scheduler.allowed-failures": 3}).items():
        found = yaml.safe_load(of_kind(objects, "ConfigMap")[0]["data"]["dask.yaml"])
        for key in name.split("."):
            found = found[key]
        assert str(found) == str(value)


@pytest.mark.parametrize("mode", ["single", "cluster"])
def test_the_driver_waits_for_an_earlier_pods_claim(tmp_path, mode):
    env = pods_in(render(tmp_path, mode=mode))["driver"]["containers"][0]["env"]
    assert {"name": "TOKENMILL_CLAIM_WAIT_SECONDS", "value": "600"} in env


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"job": ""}, "--set-file job="),
        ({"job": "job.yaml"}, "not its name"),
        ({"job": "# ${A}\nsteps: $${B} ${C:-c} ${DATA}"}, "uses ${DATA}"),
        ({"image": {"repository": "example.test:5000/tokenmill:7"}}, "image.tag"),
        ({"schedule": {"kind": "CronWorkflow"}}, "schedule.cron"),
        ({"job": "steps: [tokenize: {map: clean.py:join}]"}, "--set-file code.clean=clean.py"),
        ({"code": {"submit": "pass"}}, "submit"),
        ({"code": {"tokenmill_scale": "pass"}}, "tokenmill_scale"),
        ({"mode": "dask"}, "mode"),
        ({"tls": {"secret": "dask"}}, "tls.secret needs mode=cluster"),
        ({"mode": "adaptive", "workers": {"min": 5}}, "at least workers.min"),
        ({"worker": {"count": 2}}, "worker"),
        ({"workers": {"memory": "2GB"}}, "memory"),
        ({"driver": {"memory": "256Mi"}}, "driver.memory is 256Mi"),
        ({"schedule": {"cron": "nightly"}}, "cron"),
    ],
)
def test_wrong_values_are_refused(tmp_path, values, message):
    done = helm(tmp_path, "template", "x", CHART, values={"job": "steps: []"} | values)
    assert (done.returncode, message in done.stderr) == (1, True)


def with_account(server, objects, role, folder, hosts=()):
    """The command and the options for a pod that calls the API with its own rights."""
    pod, account = pods_in(objects)[role], folder / "account"
    account.mkdir()
    (account / "token").write_text(server.kubectl("create", "token", pod["serviceAccountName"]).stdout.strip())
    (account / "namespace").write_text(NAMESPACE)
    (account / "ca.crt").write_bytes(server.authority.read_bytes())
    return container_of(
        pod,
        folder / "pod",
        "127.0.0.2",
        of_kind(objects, "ConfigMap")[0]["data"],
        hosts={"/var/run/secrets/kubernetes.io/serviceaccount": account, **dict(hosts)},
        env={"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(server.port)},
    )


def test_the_scaler_follows_a_real_runs_backlog_and_ends_at_no_worker(server, tmp_path, lines_file, words_json):
    """The test stands in for the Deployment's controller, and starts two of the workers that the scaler asks for."""
    objects = render(tmp_path, "elastic", mode="adaptive", workers={"count": 7, "idleSeconds": 4})
    server.kubectl("create", objects=objects)
    (tmp_path / "slow.py").write_text("import time\ndef wait(batch):\n    time.sleep(0.5)\n    return batch\n")

    def replicas():
        asked = server.kubectl("get", "deployment", "elastic-tokenmill-worker", "--output", "jsonpath={.spec.replicas}")
        return int(asked.stdout)

    places = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": None}
    with LocalCluster(n_workers=0, threads_per_worker=1, memory_limit="2GB", **places) as cluster:
        hosts = {"elastic-tokenmill-scheduler:8787": f"127.0.0.1:{cluster.scheduler.http_server.port}"}
        words, options = with_account(server, objects, "scaler", tmp_path, hosts)
        flags = ["--tokenizer", words_json, "--map", f"{tmp_path}/slow.py:wait", "--partition-size", 200]
        flags += ["--scheduler", cluster.scheduler_address, "--output", tmp_path / "ids"]
        with subprocess.Popen(words, **options) as scaler:
            try:
                wait_for(lambda: replicas() == 0)
                with subprocess.Popen(command("tokenize", lines_file, *flags)) as driver:
                    wait_for(replicas)
                    cluster.scale(2)
                    wait_for(lambda: replicas() == 7)
                assert driver.returncode == 0
                wait_for(lambda: replicas() == 0)
            finally:
                scaler.kill()


def test_the_scaler_removes_idle_workers_before_busy_ones(server, tmp_path):
    """Kubernetes' own controllers make and remove the pods. For each, the test starts a worker with its name."""
    objects = render(tmp_path, "choosy", mode="adaptive", workers={"count": 8, "idleSeconds": 0})
    server.kubectl("create", objects=objects)
    server.kubectl("scale", "deployment", "choosy-tokenmill-worker", "--replicas", 8)

    def pods():
        labels = "app.kubernetes.io/instance=choosy,app.kubernetes.io/component=worker"
        return server.kubectl(
            "get", "pods", "--selector", labels, "--output", "jsonpath={..metadata.name}"
        ).stdout.split()

    flags = ["--controllers=deployment,replicaset", "--leader-elect=false", "--secure-port=0"]
    places = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": None}
    with ExitStack() as stack:

        def start(words, **options):
            stack.callback(stack.enter_context(subprocess.Popen(words, **options)).kill)

        start(["kube-controller-manager", "--kubeconfig", server.config, *flags])
        wait_for(lambda: len(pods()) == 8)
        cluster = stack.enter_context(LocalCluster(n_workers=0, processes=False, protocol="tcp", **places))
        options = {"nthreads": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        cluster.worker_spec.update({name: {"cls": Worker, "options": options} for name in pods()})
        cluster.scale(8)
        client, busy = stack.enter_context(cluster.get_client()), pods()[1::3]
        stack.callback((done := Event("done", client)).set)
        tasks = [client.submit(Event.wait, done, workers=name, pure=False) for name in busy]

        def working():
            workers = client.scheduler_info(-1)["workers"].values()
            return sum(worker["metrics"]["task_counts"].get("executing", 0) for worker in workers)

        wait_for(lambda: working() == len(tasks))
        hosts = {"choosy-tokenmill-scheduler:8787": f"127.0.0.1:{cluster.scheduler.http_server.port}"}
        words, options = with_account(server, objects, "scaler", tmp_path, hosts)
        start(words, **options)
        wait_for(lambda: len(pods()) <= len(busy))
        assert pods() == busy

    # With the scaler's rights, neither the pod nor its status lets the image be changed.
    for name, is_refused in ((busy[0], True), (f"{busy[0]}/status", False)):
        words = [sys.executable, "-c", CHANGE_IMAGE, tmp_path / "account", name]
        done = subprocess.run(words, env=options["env"], cwd=CHART / "files", capture_output=True, text=True)
        assert ("answers 403" in done.stderr, done.returncode) == (is_refused, is_refused)
    assert "other" not in server.kubectl("get", "pod", busy[0], "--output", "jsonpath={..image}").stdout


@pytest.mark.parametrize(("end", "code"), [("Successful", 0), ("Failed", 1), ("Running", 1), ("SIGTERM", 1)])
def test_a_schedule_starts_a_daskjob_with_its_own_rights_and_ends_as_that_does(server, tmp_path, end, code):
    objects = render(tmp_path, end.lower(), mode="operator", schedule=SCHEDULES["CronJob"])
    server.kubectl("create", objects=objects)
    name = f"{end.lower()}-tokenmill"
    words, options = with_account(server, objects, "submit", tmp_path)
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options) as submit:
        assert submit.stdout.readline().startswith(f"Started the DaskJob {name}")
        if end == "SIGTERM":
            submit.terminate()
            wait_for(lambda: server.kubectl("get", "daskjob", name, check=False).returncode)
        else:  # as the operator would. No runner's pod is there, so a running one has lost it.
            status = json.dumps({"status": {"jobStatus": end}})
            server.kubectl("patch", "daskjob", name, "--subresource=status", "--type=merge", "--patch", status)
        assert submit.wait() == code
