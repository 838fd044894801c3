"""Real processes on loopback, and a small HTTP client for them."""

import json
import os
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

DEPLOY = Path(__file__).parents[1]
CHART = DEPLOY / "helm/skein"
SKEIN = os.environ.get("SKEIN_TEST_BINARY", str(DEPLOY.parent / "target/debug/skein"))
PATIENCE = 240


def until(what, condition):
    """Gives the condition's first true value. A server that does not listen yet counts as false."""
    deadline, last = time.monotonic() + PATIENCE, None
    while time.monotonic() < deadline:
        try:
            if last := condition():
                return last
        except OSError as error:
            last = error
        time.sleep(0.1)
    raise TimeoutError(f"gave up waiting until {what}; last: {last!r}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def request(url, body=None, *, key=None, headers=(), method=None, tls=None, timeout=PATIENCE):
    """The response, whatever its status."""
    headers = {
        "content-type": "application/json",
        **({"authorization": f"Bearer {key}"} if key else {}),
        **dict(headers),
    }
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    data = None if body is None else json.dumps(body).encode()
    try:
        return opener.open(urllib.request.Request(url, data, headers, method=method), timeout=timeout)
    except urllib.error.HTTPError as refusal:
        return refusal


def counting(last):
    """A question for the built-in model, and its answer."""
    return f"Count to {last}.", ", ".join(map(str, range(1, last + 1))) + "."


class Client:
    def __init__(self, url, key=None, tls=None):
        self.url, self.key, self.tls = url, key, tls

    def call(self, path, body=None, **options):
        return request(self.url + path, body, **{"key": self.key, "tls": self.tls, **options})

    def status(self):
        return json.load(self.call("/view/status"))

    def serving(self):
        return [pipeline for pipeline in self.status()["pipelines"] if pipeline["state"] == "serving"]

    def ask(self, message, headers=(), **fields):
        body = {"model": "tiny", "messages": [{"role": "user", "content": message}], "temperature": 0, **fields}
        return self.call("/v1/chat/completions", body, headers=headers)

    def stream(self, message, **fields):
        """Yields the reply's pieces, and fails unless the stream ends in good order."""
        with self.ask(message, stream=True, **fields) as response:
            assert response.status == 200, response.read()
            for data in (line[5:].strip() for line in response if line.startswith(b"data:")):
                if data == b"[DONE]":
                    return
                piece = json.loads(data)
                assert "error" not in piece, piece
                yield piece["choices"][0]["delta"].get("content") or ""
        raise AssertionError("the stream was cut off")

    def chat(self, message, **fields):
        return "".join(self.stream(message, **fields))


class Processes:
    """Starts programs, each with a log in the folder, and kills them all at the end."""

    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, *command, env=None):
        # Many workers share this machine's few cores.
        env = env and {"RAYON_NUM_THREADS": "1", "TOKIO_WORKER_THREADS": "2", **env}
        log = self.folder / f"{len(self.started)}-{Path(command[0]).name}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        process.log = log.read_text
        self.started.append(process)
        return process

    def skein(self, *arguments, **variables):
        """A coordinator or worker on a free port, which becomes its `address`."""

        def listening():
            assert process.poll() is None, process.log()
            return re.search(r"^listening on (\S+)\n", process.log(), re.MULTILINE)

        variables = {"SKEIN_BACKEND": "cpu", "SKEIN_LISTEN": "127.0.0.1:0", "HOME": str(self.folder), **variables}
        process = self.start(SKEIN, *arguments, env=variables)
        process.address = until("the server listens", listening)[1]
        return process

    def coordinators(self, *options):
        """The leader and the follower of a new pool."""
        serve = ["serve", "--pool=test", f"--state-store={self.folder}/store", *options]
        leader = self.skein(*serve)
        until("the first leads", lambda: "this coordinator leads" in leader.log())
        return leader, self.skein(*serve)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.started):
            process.kill()
            process.wait()
