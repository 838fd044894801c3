"""The server as HTTP's specification and a proxy expect it, and what every streaming route must have."""

import grp
import http.client
import json
import os
import pwd
import socket
import subprocess
from contextlib import closing, contextmanager

import pytest
import skein
from pool import BINARY, PATIENCE, ROOT, serve, user, wait_until

JSON = {"Content-Type": "application/json"}
ENDLESS = {"max_tokens": 60_000, "ignore_eos": True, "stream": True}
STREAMS = {
    "/v1/completions": {"prompt": "Once"},
    "/v1/chat/completions": {"messages": user("Hello")},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": user("Hello")},
}


@contextmanager
def send(address, path, body=None, headers=JSON, method=None):
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request(method or ("POST" if body else "GET"), path, body and json.dumps(body), headers)
        with connection.getresponse() as response:
            yield response


def head(*arguments, **options):
    with send(*arguments, **options) as response:
        return response.status, response.headers


@pytest.fixture(scope="module")
def workerless():
    """Its streams begin, and then have nothing to say."""
    with serve("--cors-origin", "http://localhost:5173/", workers=0) as address:
        yield address


def test_health_is_readiness(server, workerless):
    wait_until(lambda: head(server, "/health")[0] == 200)
    assert head(workerless, "/health")[0] == 503


@pytest.mark.parametrize(
    ("accept", "kind"),
    [
        ("*/*", "text/plain; version=0.0.4"),
        ("text/plain;version=0.0.4", "text/plain; version=0.0.4"),
        ("application/openmetrics-text;q=0.2, text/plain;q=0.9", "text/plain; version=0.0.4"),
        ("Application/OpenMetrics-Text; version=1.0.0; q=0.5,text/plain;q=0.2,*/*;q=0.1", "application/openmetrics"),
    ],
)
def test_metrics_come_in_the_format_that_is_asked_for(server, accept, kind):
    with send(server, "/metrics", headers={"Accept": accept}) as response:
        page = response.read().decode()
    assert response.headers["Content-Type"].startswith(kind) and "\nskein_coordinator_ready " in page
    assert page.endswith("# EOF\n") == ("openmetrics" in kind)


def test_headers_are_read_as_the_specification_says():
    with serve("--api-key", "key") as address:
        body, key = {"prompt": "a"}, {"authorization": "bEARER  key"}
        assert head(address, "/tokenize", body, key | {"content-type": "Application/JSON ; charset=UTF-8"})[0] == 200
        assert head(address, "/tokenize", body, key | {"Content-Type": "application/jsonp"})[0] == 400
        assert head(address, "/tokenize", body, key | JSON | {"Content-Encoding": "gzip"})[0] == 415
        assert head(address, "/v1/models", headers=key, method="HEAD")[0] == 200
        status, headers = head(address, "/v1/responses", headers=key)
        assert (status, headers["Allow"]) == (405, "POST")
        for path, body in STREAMS.items():
            status, headers = head(address, path, body)
            assert (status, headers["WWW-Authenticate"]) == (401, "Bearer")


def test_only_the_origins_that_are_given_are_allowed(server, workerless):
    def allowed(address, origin):
        asked = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return head(address, "/v1/messages", headers=asked, method="OPTIONS")[1]["Access-Control-Allow-Origin"]

    assert allowed(workerless, "http://localhost:5173") == "http://localhost:5173"
    assert allowed(workerless, "http://localhost:5174") is None
    assert allowed(server, "http://localhost:5173") is None


def test_a_model_answers_to_the_name_that_it_is_given():
    with serve("--model", "rwkv=tiny") as address:
        assert head(address, "/v1/completions", {"model": "rwkv", "prompt": "a"})[0] == 200
        with send(address, "/v1/models") as response:
            assert [model["id"] for model in json.load(response)["data"]] == ["rwkv"]
    source = str(ROOT / "tests/fixtures/shapes/v7.pth")
    with serve("--model", source) as address:
        assert head(address, "/v1/completions", {"model": source, "prompt": [1]})[0] == 200


@pytest.mark.parametrize("path", STREAMS)
def test_hanging_up_stops_the_work(server, path):
    with skein.Client(server) as watcher:
        with send(server, path, STREAMS[path] | ENDLESS):
            wait_until(lambda: watcher.status().running == 1)
        wait_until(lambda: watcher.status().running == 0)


@contextmanager
def worker(address):
    command = [BINARY, "worker", "--coordinator", address, "--listen", "127.0.0.1:0", "--backend", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def deltas(response):
    """The text of a stream of either dialect that has named events."""
    for line in response:
        event = json.loads(line[5:]) if line.startswith(b"data:") else {}
        if event.get("type") == "response.output_text.delta":
            yield event["delta"]
        elif event.get("type") == "content_block_delta":
            yield event["delta"]["text"]


def test_responses_and_messages_outlive_their_worker():
    question = "Count to 200."
    with (
        serve("--settle-time", "0.1", workers=0) as address,
        send(address, "/v1/responses", {"input": question, "stream": True}) as first,
        send(address, "/v1/messages", {"messages": user(question), "stream": True}) as second,
    ):
        streams = [deltas(first), deltas(second)]
        with worker(address):
            starts = [next(stream) for stream in streams]
        with worker(address):
            texts = [start + "".join(stream) for start, stream in zip(starts, streams, strict=True)]
        assert texts == [", ".join(map(str, range(1, 201))) + "."] * 2
        with send(address, "/view/status") as status:
            assert json.load(status)["totals"]["replayed_tokens"] > 0


def test_a_silent_stream_is_kept_alive_and_nginx_passes_that_on_at_once(workerless, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folders = "".join(f"{kind}_temp_path {tmp_path};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
    proxy = f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://{workerless}; }} }}"
    account = f"user {pwd.getpwuid(os.getuid()).pw_name} {grp.getgrgid(os.getgid()).gr_name};"
    process = f"{account} daemon off; master_process off; pid nginx.pid;"
    settings = tmp_path / "nginx.conf"
    settings.write_text(f"{process} events {{}} http {{ access_log off; {folders} {proxy} }}")
    with subprocess.Popen(["nginx", "-e", "stderr", "-p", tmp_path, "-c", settings]) as nginx:
        try:
            wait_until(lambda: (tmp_path / "nginx.pid").exists() or nginx.poll() is not None)
            with send(f"127.0.0.1:{port}", "/v1/completions", {"prompt": "a", "stream": True}) as response:
                assert response.readline() == b": keep-alive\n"
                # Had it been buffered, it would have come with the error that ends the stream.
                with skein.Client(workerless) as watcher:
                    assert watcher.status().waiting == 1
        finally:
            nginx.kill()
