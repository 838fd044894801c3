"""A real Prometheus scrapes a running pool."""

import json
import math
import re
from functools import partial
from urllib.parse import urlencode

import yaml
from support import CHART, DEPLOY, Client, counting, free_port, request, until

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
ALERTS = (CHART / "files/alerts.yaml").read_text()


def test_every_query_of_the_dashboard_returns_data_and_counts_a_pool_once(processes):
    leader, follower = processes.coordinators("--stages=2", "--slots=8", "--api-key=key", "--cluster-token=token")
    join = ["worker", f"--coordinator={leader.address},{follower.address}", "--cluster-token=token"]
    servers = [leader, follower, processes.skein(*join), processes.skein(*join)]
    client, prometheus = Client(f"http://{follower.address}", "key"), f"127.0.0.1:{free_port()}"
    targets = {"targets": [server.address for server in servers], "labels": {"namespace": "models"}}
    config = processes.folder / "prometheus.yaml"
    config.write_text(
        yaml.dump({"scrape_configs": [{"job_name": "pool", "scrape_interval": "1s", "static_configs": [targets]}]})
    )
    processes.start(
        "prometheus",
        f"--config.file={config}",
        f"--storage.tsdb.path={processes.folder}/tsdb",
        f"--web.listen-address={prometheus}",
    )

    def values(query):
        query = query.replace("$namespace", ".*").replace("$job", "pool").replace("$__rate_interval", "10m")
        answer = json.load(request(f"http://{prometheus}/api/v1/query?{urlencode({'query': query})}"))
        return [float(sample["value"][1]) for sample in answer["data"]["result"]]

    until("Prometheus is ready", lambda: request(f"http://{prometheus}/-/ready").status == 200)
    until("it has scraped all four", lambda: values("up") == [1, 1, 1, 1])
    question, answer = counting(20)
    usages = [json.load(client.ask(f"{'Hello. ' * 40}{question}", max_tokens=30))["usage"] for _ in range(2)]
    assert client.chat(question) == answer
    until("it has scraped the requests", lambda: values('sum(skein_requests_total{outcome="completed"})') == [3])
    until("it has scraped the pipeline", lambda: values("skein_model_serving") == [1])

    assert values("sum(skein_slots)") == [8]
    assert (
        values(f'sum(skein_coordinator_leads{{instance="{leader.address}"}})')
        == values("sum(skein_coordinator_leads)")
        == [1]
    )
    assert client.status()["totals"]["generated_tokens"] >= len(answer)
    assert values("sum(skein_time_to_first_token_seconds_count)") == [3]
    assert values("sum(skein_cached_tokens_total)")[0] >= usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]

    def has_data(query):
        found = values(query)
        return found and all(map(math.isfinite, found))

    # A rate needs two samples, and each process is scraped at a time of its own.
    for query in queries:
        until(f"{query} has data", partial(has_data, query))
    print(f"{len(queries)} queries returned data")

    # What the rules and the autoscalers name is exported, and the manual lists all that is.
    exported = "".join(request(f"http://{server.address}/metrics").read().decode() for server in servers)
    for name in set(re.findall(r"skein_\w+", ALERTS + (CHART / "templates/autoscaling.yaml").read_text())):
        assert values(name), name
    manual = (DEPLOY.parent / "docs/monitoring.md").read_text()
    for name in re.findall(r"^# TYPE (\S+)", exported, re.MULTILINE):
        assert name.startswith("skein_") and f"`{name}" in manual, name
