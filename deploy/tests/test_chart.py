"""What a real API server makes of the chart."""

import json
import re
import subprocess

import pytest
import yaml
from support import CHART, DEPLOY, SKEIN, until

GPU = f"--values={CHART}/values-gpu.yaml"
POOL = "--set=coordinator.replicas=2,states.volume.accessMode=ReadWriteMany"


def render(*options, release="skein"):
    command = ["helm", "template", release, CHART, *options]
    return subprocess.run(command, text=True, capture_output=True, check=False)


def objects_of(*options):
    rendered = render("--set=keys.existingSecret=keys", *options)
    assert rendered.returncode == 0, rendered.stderr
    return {(found["kind"], found["metadata"]["name"]): found for found in yaml.safe_load_all(rendered.stdout) if found}


def pods(namespace, count):
    """Pod Security judges pods, so these exist only if they meet the restricted level."""
    until(f"{count} pods are admitted", lambda: len(namespace.get("pods")) == count)
    return sorted((pod["spec"] for pod in namespace.get("pods")), key=lambda pod: pod["containers"][0]["name"])


@pytest.mark.parametrize("options", [[], [GPU, "--set=model.name=7.2b@main"]], ids=["default", "gpu"])
def test_installs_and_upgrades_and_keeps_its_secrets(namespace, options):
    def secrets():
        return [namespace.get(f"secrets/skein-{name}")["data"] for name in ["keys", "tls"]]

    namespace.helm("install", {}, *options)
    _, worker, _ = pods(namespace, 3)
    assert worker["containers"][0]["image"].endswith("-cuda") == bool(options)
    assert [item["key"] for item in worker["volumes"][0]["secret"]["items"]] == ["cluster-token"]
    keys = namespace.get("secrets/skein-keys")["data"]
    assert len(set(keys.values())) == 3

    namespace.helm("upgrade", {"tls": {"enabled": True}}, *options)
    before = secrets()
    namespace.helm("upgrade", {"tls": {"enabled": True}, "image": {"tag": "next"}}, *options)
    assert secrets() == before and before[0] == keys
    for deployment in namespace.get("deployments", "apps/v1"):
        assert ":next" in deployment["spec"]["template"]["spec"]["containers"][0]["image"]


def test_the_namespace_refuses_a_pod_that_is_not_restricted(namespace):
    with pytest.raises(AssertionError, match="PodSecurity"):
        namespace.helm("install", {"coordinator": {"podSecurityContext": {"runAsUser": 0}}})


def test_every_option_is_accepted(cluster, namespace):
    # These take any content, so they check names and metadata only.
    operator = "monitoring.coreos.com"
    for group, version, kind in [
        (operator, "v1", "ServiceMonitor"),
        (operator, "v1", "PrometheusRule"),
        ("keda.sh", "v1alpha1", "ScaledObject"),
    ]:
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        names, versions = (
            {"kind": kind, "plural": f"{kind.lower()}s"},
            [{"name": version, "served": True, "storage": True, "schema": schema}],
        )
        spec = {"group": group, "scope": "Namespaced", "names": names, "versions": versions}
        definition = {"metadata": {"name": f"{names['plural']}.{group}"}, "spec": spec}
        cluster.api("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    until("they are served", lambda: cluster.call("/apis/keda.sh/v1alpha1/scaledobjects").status == 200)

    namespace.helm("install", {}, GPU, f"--values={DEPLOY}/tests/every-option.yaml")
    coordinator, _, *workers = [pod["containers"][0] for pod in pods(namespace, 4)]
    assert "--advertise=[$(POD_IP)]:7450" in coordinator["args"]
    assert {"--state-store=s3://states/skein", "--max-queued-tokens=16777216", "--log-prompts"} <= {
        *coordinator["args"]
    }
    assert {"name": "AWS_ALLOW_HTTP", "value": "true"} in coordinator["env"]
    assert {worker["image"] for worker in workers} == {"registry.example/skein:1", "registry.example/skein:1-cuda"}
    assert not namespace.get("persistentvolumeclaims")
    assert [secret for secret in namespace.get("secrets") if secret["metadata"]["name"].startswith("skein")] == []

    # The binary knows every flag, or it would not get as far as the help.
    for container in [coordinator, *workers]:
        subprocess.run([SKEIN, *container["args"], "--help"], check=True, capture_output=True)

    deployments = {found["metadata"]["name"] for found in namespace.get("deployments", "apps/v1")}
    [hpa] = namespace.get("horizontalpodautoscalers", "autoscaling/v2")
    [keda] = namespace.get("scaledobjects", "keda.sh/v1alpha1")
    assert {scaler["spec"]["scaleTargetRef"]["name"] for scaler in [hpa, keda]} < deployments
    assert hpa["spec"]["minReplicas"] == keda["spec"]["minReplicaCount"] == 3
    [rules] = namespace.get("prometheusrules", "monitoring.coreos.com/v1")
    assert all(
        f'namespace="{namespace.name}", job="skein"' in rule["expr"] for rule in rules["spec"]["groups"][0]["rules"]
    )
    assert json.loads(namespace.get("configmaps/skein-dashboard")["data"]["skein.json"])["panels"]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("modle.name=7.2b", "modle"),
        ("model.name=/models/a.pth", "volume"),
        ("model.name=chat=/models/a.pth", "volume"),
        ("model.name=7.2b@COMMIT", "skein model pull"),
        ("extraModels[0].name=draft", "source"),
        ("extraModels[0].name=draft,extraModels[0].source=/models/a.pth", "model.volume"),
        ("extraModels[0].name=draft,extraModels[0].source=tiny,extraModels[0].quantise=int8", "quantise"),
        ("coordinator.replicas=2", "ReadWriteMany"),
        ("coordinator.replicas=2,states.volume.existingClaim=ours", "ReadWriteMany"),
        ("coordinator.replicas=0", "replicas"),
        ("pools.cpu.replica=3", "replica"),
        ("pools.cpu.replicas=-1", "replicas"),
        ("pools.cpu.backend=rocm", "backend"),
        ("pools.Big_Cards.backend=cuda", "Big_Cards"),
        ("pools.cpu.resources.limit.memory=1Gi", "limit"),
        ("pools.cpu.autoscaling.mode=keda", "prometheusAddress"),
        ("pools.cpu.autoscaling.mode=hpa,pools.cpu.autoscaling.minReplicas=9", "maxReplicas"),
        ("coordinator.settings.drain-timeout=600", "drain-timeout"),
        ("states.store=s3", "url"),
        ("states.s3.url=s3://states", "url"),
        ("tls.mutual=true", "mutual"),
        ("traces.endpoint=collector:4317", "endpoint"),
    ],
)
def test_a_mistake_is_refused_by_name(setting, named):
    rendered = render(f"--set={setting}")
    assert rendered.returncode != 0 and named in rendered.stderr, rendered.stderr


def test_values_that_an_older_chart_left_render_the_same():
    assert objects_of("--set=coordinator.replicas=null,extraModels=null,states.volume.accessMode=null") == objects_of()


def test_several_coordinators_are_spread_and_may_call_each_other():
    def spreading(*options):
        template = objects_of(POOL, *options)["Deployment", "skein-coordinators"]["spec"]["template"]
        return template["metadata"]["labels"], template["spec"]["topologySpreadConstraints"]

    labels, constraints = spreading()
    assert [constraint["labelSelector"]["matchLabels"] for constraint in constraints] == [labels, labels]
    assert spreading("--set=coordinator.topologySpreadConstraints[0].topologyKey=rack")[1] == [{"topologyKey": "rack"}]
    own, *_ = objects_of(POOL, "--set=networkPolicy.clients[0].ipBlock.cidr=192.0.2.0/24")["NetworkPolicy", "skein"][
        "spec"
    ]["ingress"]
    assert {"port": 7450} in own["ports"] and own["from"][0]["podSelector"]["matchLabels"].items() <= labels.items()


def test_the_longest_names_fit():
    rendered = render(f"--set=pools.{'p' * 18}.replicas=0", release="r" * 53)
    objects = [found for found in yaml.safe_load_all(rendered.stdout) if found]
    assert max(len(found["metadata"]["name"]) for found in objects) <= 63
    assert [found["spec"]["replicas"] for found in objects if found["kind"] == "Deployment"] == [1, 2, 0]


def test_the_chart_has_the_version_of_the_binary():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    version = re.fullmatch(r"skein (\S+)\n", subprocess.check_output([SKEIN, "--version"], text=True))[1]
    assert chart["version"] == chart["appVersion"] == version


def test_autoscaling_keeps_a_whole_pipeline():
    rendered = render("--set=pools.cpu.autoscaling.mode=hpa,coordinator.settings.stages=3", release="7b")
    objects = {found["kind"]: found for found in yaml.safe_load_all(rendered.stdout) if found}
    assert objects["HorizontalPodAutoscaler"]["spec"]["minReplicas"] == 3
    assert objects["Service"]["metadata"]["name"].startswith("skein-7b")
