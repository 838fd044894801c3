"""The chart's pods at work, under Kubernetes' own controllers and scheduler."""

import base64
import contextlib
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from node import Node
from support import Client, counting, until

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
def load(client, streams=2):
    """Keeps asking, with no retry. Any reply that is refused, cut off or wrong fails the test."""
    over = threading.Event()

    def keep_asking(last):
        question, answer, count = *counting(last), 0
        while not over.wait(0.05):
            assert client.chat(question) == answer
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

    with load(client):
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
