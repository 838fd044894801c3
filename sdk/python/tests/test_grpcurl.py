"""grpcurl has no .proto file here: it learns everything through reflection."""

import json
import os
import shutil
import subprocess

import pytest
from pool import COUNT_TO_10, PATIENCE

pytestmark = pytest.mark.skipif(
    not shutil.which("grpcurl") and "SKEIN_TEST_NO_SKIPS" not in os.environ, reason="grpcurl is not installed"
)


def grpcurl(*arguments):
    return subprocess.run(["grpcurl", *arguments], capture_output=True, text=True, timeout=PATIENCE, check=False)


def call(server, method, request):
    done = grpcurl("-plaintext", "-d", json.dumps(request), server, method)
    assert done.returncode == 0, done.stderr
    return json.loads("[" + done.stdout.replace("}\n{", "},{") + "]")


def chat(text):
    return {"chat": {"messages": [{"role": "ROLE_USER", "content": text}]}}


def test_lists_and_describes_only_the_public_services(server):
    services = [name for name in grpcurl("-plaintext", server, "list").stdout.split() if name.startswith("skein.")]
    assert services == ["skein.v1.AdminService", "skein.v1.InferenceService", "skein.v1.StateService"]
    assert (
        "optional uint32 max_tokens = 4;"
        in grpcurl("-plaintext", server, "describe", "skein.v1.GenerateRequest").stdout
    )


def test_streams_and_resumes_from_a_state(server):
    pieces = call(server, "skein.v1.InferenceService/GenerateStream", {"request": chat("Count to 10.")})
    assert "".join(piece.get("text", "") for piece in pieces) == COUNT_TO_10
    assert pieces[-1]["finishReason"] == "FINISH_REASON_STOP"
    [first] = call(server, "skein.v1.InferenceService/Generate", chat("My name is Marika.") | {"save": {}})
    [second] = call(
        server, "skein.v1.InferenceService/Generate", chat("What is my name?") | {"state": first["state"]["id"]}
    )
    assert second["text"] == "Your name is Marika."
    assert call(server, "grpc.health.v1.Health/Check", {}) == [{"status": "SERVING"}]


def test_shows_the_code_of_an_error(server):
    assert (
        "Code: NotFound" in grpcurl("-plaintext", "-d", '{"id":"x"}', server, "skein.v1.StateService/GetState").stderr
    )


def test_works_over_tls_with_a_key(guarded, pems):
    target = ["-cacert", pems.ca, guarded, "skein.v1.InferenceService/GetModel"]
    assert json.loads(grpcurl("-H", "authorization: Bearer first", *target).stdout)["name"] == "tiny"
    assert "Unauthenticated" in grpcurl(*target).stderr
