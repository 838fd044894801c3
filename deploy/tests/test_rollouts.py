"""The chart's pods at work, under Kubernetes' own controllers and scheduler."""

import base64
import contextlib
import itertools
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from node import Node
from support import PATIENCE, Client, counting, until

CARDS = 3


class Release:
    def __init__(self, namespace, node):
        self.namespace, self.node = namespace, node
        self.values = {part: {"tolerations": node.tolerations} for part in ["coordinator", "poolDefaults"]}

    def apply(self, *settings, wait=True):
        """Installs or upgrades. Earlier settings stay."""
        options = ["--install", "--reuse-values", *(f"--set={setting}" for setting in settings)]
        self.namespace.helm("upgrade", self.values, *options)
        if wait:
            until("the rollout is complete", self.is_complete)

    def is_complete(self):
        deployments = self.namespace.get("deployments", "apps/v1")
        return len(self.namespace.get("pods")) == sum(found["spec"]["replicas"] for found in deployments) and all(
            found["status"].get("observedGeneration") == found["metadata"]["generation"]
            and found["status"].get("updatedReplicas", 0) == found["spec"]["replicas"]
            and found["status"].get("readyReplicas", 0) == found["spec"]["replicas"]
            for found in deployments
        )

    def client(self):
        """One that goes through the clients' Service."""
        until("the Service has an endpoint", lambda: self.node.endpoints("skein", "api"))
        key = base64.b64decode(self.namespace.get("secrets/skein-keys")["data"]["api-keys"]).decode()
        files, tls = self.node.running("coordinator")[0].mounts.get("/etc/skein/tls"), None
        if files:
            tls = ssl.create_default_context(cafile=files / "ca.crt")
            tls.load_cert_chain(files / "tls.crt", files / "tls.key")
            # The Service's name is not in this machine's DNS.
            tls.check_hostname = False
        return Client(f"{'https' if tls else 'http'}://{self.node.services['skein']}:7450", key, tls)

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        return self.namespace.cluster.call(self.namespace.path(f"pods/{pod.name}/eviction"), eviction).status


@pytest.fixture
def release(namespace, processes):
    node = Node(namespace, processes, CARDS)
    yield Release(namespace, node)
    node.stop()
    # No process crashed, failed its liveness probe, or outlasted its grace period.
    for pod in node.pods.values():
        assert pod.exits in ([[], [0]] if pod.deleted.is_set() else [[]]), pod.process.log()


@contextlib.contextmanager
def load(chat, streams=2):
    """Keeps asking, with no retry. Any reply that is refused, cut off or wrong fails the test."""
    over = threading.Event()

    def keep_asking(last):
        question, answer, count = *counting(last), 0
        while not over.wait(0.05):
            assert chat(question) == answer
            count += 1
        return count

    with ThreadPoolExecutor(streams) as threads:
        counts = threads.map(keep_asking, range(10, 10 + streams))
        try:
            yield
        finally:
            over.set()
        counts = list(counts)
        print(f"{sum(counts)} requests were answered")
        assert min(counts) > 1


def test_the_defaults_serve_although_the_coordinator_is_unready_until_workers_join(release):
    release.apply()
    client, (question, answer) = release.client(), counting(5)
    assert client.chat(question) == answer
    assert Client(client.url).ask(question).status == 401
    names = {worker["id"].rpartition("-")[0] for worker in client.status()["workers"]}
    assert names == {pod.name for pod in release.node.running("worker")}


def test_scaling_and_rolling_with_no_free_card_and_with_mutual_tls_lose_no_request(release):
    release.apply(
        "tls.enabled=true,tls.mutual=true,coordinator.settings.stages=2,coordinator.settings.settle-time=1",
        r"pools.cpu.resources.limits.nvidia\.com/gpu=1",
    )
    client = release.client()
    assert release.node.running("worker")[0].variables()["SKEIN_PORT"].startswith("tcp://")

    with load(client.chat):
        # The third worker is a spare, and the rollout completes only if that counts as ready.
        release.apply(f"pools.cpu.replicas={CARDS}")
        assert sum(worker["layers"] is None for worker in client.status()["workers"]) == 1

        old = release.node.running("worker")
        release.apply("pools.cpu.podAnnotations.version=next")
        assert [pod.exits for pod in old] == [[0]] * CARDS

        # With one pipeline and no spare, requests must wait for the replacement.
        release.apply("pools.cpu.replicas=2")
        first, second = release.node.running("worker")
        until("the budget allows an eviction", lambda: release.evict(first) == 201)
        assert release.evict(second) == 429
        until("the worker is replaced", lambda: first.exits and release.is_complete())
    assert client.status()["totals"]["failovers"] == 0


def test_requests_wait_for_a_replacement_and_fail_clearly_if_it_is_late(release):
    release.apply("pools.cpu.replicas=1,pools.cpu.settings.simulate=layer=0,timeouts.pipelineSeconds=30")
    client, [coordinator] = release.client(), release.node.running("coordinator")
    answer = client.chat("Go on.", max_tokens=20)

    def lose_the_worker():
        release.apply("pools.cpu.replicas=0", wait=False)
        until("the worker has gone", lambda: not client.status()["workers"])

    lose_the_worker()
    # By now, a probe with the usual threshold would have taken the coordinator out of its Service.
    until("it has been unready for long", lambda: coordinator.failures["readinessProbe"] > 3)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(client.chat, "Go on.", max_tokens=20)
        until("the request waits", lambda: client.status()["waiting"] == 1)
        release.apply("pools.cpu.replicas=1")
        assert waiting.result() == answer

    lose_the_worker()
    refusal = client.ask("Go on.")
    assert refusal.status == 503 and b"--pipeline-timeout" in refusal.read()


def test_a_stream_outlasts_an_upgrade_of_every_pod(release):
    release.apply("coordinator.settings.stages=2,pools.cpu.settings.simulate=layer=0.005")
    client, old = release.client(), list(release.node.pods.values())
    stream = client.stream("Go on.", max_tokens=600)
    reply = next(stream)
    release.apply("image.tag=next", wait=False)
    [coordinator] = [pod for pod in old if "coordinator" in pod.name]
    until("the coordinator is told to stop", coordinator.deleted.is_set)
    assert coordinator.process.poll() is None
    reply += "".join(stream)

    until("the rollout is complete", release.is_complete)
    assert [pod.exits for pod in old] == [[0]] * 3
    assert len(reply) > 300 and reply.startswith(release.client().chat("Go on.", max_tokens=50)[:-3])


def test_one_coordinator_becomes_two_whose_rolling_upgrade_fails_no_request(release):
    release.apply(
        "states.volume.accessMode=ReadWriteMany,pools.cpu.replicas=1",
        "extraModels[0].name=second,extraModels[0].source=tiny,extraModels[0].slots=4",
    )
    release.apply("coordinator.replicas=2")
    client, old = release.client(), release.node.running("coordinator")
    assert {found["address"] for found in client.status()["coordinators"]} == {f"{pod.address}:7450" for pod in old}
    assert {pipeline["model"]: pipeline["slots"] for pipeline in client.serving()}["second"] == 4

    # A key that is added to the Secret works with no restart, and outlasts the upgrade.
    keys = {"stringData": {"api-keys": f"{client.key} research\nanother-key research\n"}}
    release.namespace.cluster.api(release.namespace.path("secrets/skein-keys"), keys, "PATCH")
    for pod in old:
        pod.mount_all()
    pods = [Client(f"http://{pod.address}:7450", "another-key") for pod in old]
    until("both take the new key", lambda: all(pod.call("/v1/models").status == 200 for pod in pods))
    assert client.ask("Hello.", save_state={"name": "shared"}, max_tokens=1).status == 200
    api = openai.OpenAI(base_url=f"{client.url}/v1", api_key="another-key", max_retries=0, timeout=PATIENCE)
    turns = itertools.count()

    def chat(question):
        asked = {"model": "second", "messages": [{"role": "user", "content": question}], "temperature": 0}
        if next(turns) % 2:
            return api.chat.completions.create(**asked).choices[0].message.content
        chunks = api.chat.completions.create(**asked, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    with api, load(chat, streams=3):
        release.apply("coordinator.podAnnotations.version=next")
        assert [pod.exits for pod in old] == [[0], [0]]
        first, second = release.node.running("coordinator")
        until("the budget allows an eviction", lambda: release.evict(first) == 201)
        assert release.evict(second) == 429
        until("the coordinator is replaced", lambda: first.exits and release.is_complete())
    assert json.load(client.call("/v1/states/shared", key="another-key"))["id"] == "shared"
