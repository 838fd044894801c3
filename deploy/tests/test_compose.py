"""The Compose file's services, as Compose itself reads them, run as local processes."""

import json
import os
import subprocess

from support import DEPLOY, Client, counting, until

KEYS = {"SKEIN_API_KEY": "client", "SKEIN_ADMIN_KEY": "admin", "SKEIN_CLUSTER_TOKEN": "token"}


def config(variables):
    command = ["docker-compose", f"--file={DEPLOY}/compose.yaml", f"--env-file={os.devnull}", "config", "--format=json"]
    return subprocess.run(
        command, env={"PATH": os.environ["PATH"], **variables}, text=True, capture_output=True, check=False
    )


def test_its_services_form_a_pool(processes):
    services = json.loads(config(KEYS).stdout)["services"]

    def start(service, coordinator=""):
        local = [
            argument.replace("coordinator:7450", coordinator).replace("=/var", f"={processes.folder}")
            for argument in service["command"]
        ]
        return processes.skein(
            *[argument for argument in local if not argument.startswith("--listen=")], **service["environment"]
        )

    address = start(services["coordinator"]).address
    for _ in range(services["worker"]["deploy"]["replicas"]):
        start(services["worker"], address)
    client, (question, answer) = Client(f"http://{address}", "client"), counting(5)
    assert client.chat(question) == answer
    until("both workers serve", lambda: len(client.serving()) == 2)


def test_it_does_not_start_without_keys():
    assert "see the top of compose.yaml" in config({}).stderr
