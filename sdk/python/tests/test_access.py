import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import skein
from pool import serve


def code_of(call):
    with pytest.raises(skein.Error) as failure:
        call()
    return failure.value.code


def test_each_key_has_its_own_states(connect, guarded, pems):
    first, second = (connect(guarded, api_key=key, tls_ca=pems.ca) for key in ("first", "second"))
    state = first.create_state("A secret")
    assert state in first.states() and state not in second.states()
    assert code_of(lambda: second.export_state(state)) == "NOT_FOUND"


@pytest.mark.parametrize("key", [None, "third"])
def test_a_missing_or_wrong_key_is_refused(connect, guarded, pems, key):
    client = connect(guarded, api_key=key, tls_ca=pems.ca)
    for call in client.model, client.chat_stream("Hi").reply, lambda: client.import_state(bytes(8 << 20)):
        assert code_of(call) == "UNAUTHENTICATED"


def test_the_server_must_prove_who_it_is(connect, guarded, pems):
    assert connect(guarded, api_key="first", tls_ca=Path(pems.ca).read_bytes(), tls_name="skein.test").model()
    for address, options in [
        (guarded, {}),
        (f"https://{guarded}", {}),
        (guarded, {"tls_ca": pems.stranger}),
        (guarded, {"tls_ca": pems.ca, "tls_name": "other.test"}),
    ]:
        assert code_of(connect(address, api_key="first", retries=0, **options).model) == "UNAVAILABLE"


def test_shows_a_certificate_to_a_server_that_asks(connect, pems):
    with serve(*pems.options, "--tls-mutual") as address:
        assert connect(address, tls_ca=pems.ca, tls_cert=pems.cert, tls_key=Path(pems.key)).model().name == "tiny"
        assert code_of(connect(address, tls_ca=pems.ca, retries=0).model) == "UNAVAILABLE"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_takes_the_variables_of_the_command_line(guarded, pems, monkeypatch, tmp_path, encoding):
    (tmp_path / "key").write_text("\nfirst\n", encoding, newline="\r\n")
    (tmp_path / "ca").write_text(Path(pems.ca).read_text(), encoding, newline="\r\n")
    monkeypatch.setenv("SKEIN_SERVER", guarded)
    monkeypatch.setenv("SKEIN_API_KEY", f"@{tmp_path}/key")
    monkeypatch.setenv("SKEIN_TLS_CA", f"{tmp_path}/ca")
    with skein.Client() as client:
        assert client.model().name == "tiny"


@pytest.mark.parametrize("variable", ["http_proxy", "https_proxy", "grpc_proxy"])
def test_a_proxy_is_left_out_as_by_the_command_line(server, variable):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        variables[variable] = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        program = f"import skein; assert skein.Client({server!r}, retries=0).model().name == 'tiny'"
        subprocess.run([sys.executable, "-c", program], env=variables, check=True)


def test_a_call_without_tls_is_told_that_the_server_needs_it(connect, guarded):
    with pytest.raises(skein.Error, match="only TLS") as failure:
        connect(guarded, api_key="first").model()
    assert not failure.value.retryable


def test_an_absent_server_is_named(connect):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(skein.Error, match=f"the coordinator at {address} is unavailable") as failure:
            connect(address, retries=0).model()
    assert failure.value.retryable


def test_wrong_settings_fail_at_once(connect, server, pems):
    for address, options, words in [
        ("127.0.0.1", {}, "HOST:PORT"),
        (f"http://{server}/v1", {}, "HOST:PORT"),
        (server, {"api_key": "two words"}, "no space"),
        (server, {"tls_ca": __file__}, "not PEM"),
        (server, {"tls_ca": pems.ca, "tls_cert": pems.cert}, "go together"),
        (f"http://{server}", {"tls_ca": pems.ca}, "has no TLS"),
    ]:
        with pytest.raises(ValueError, match=words):
            connect(address, **options)


def test_a_closed_client_makes_no_calls(client):
    client.model()
    client.close()
    with pytest.raises(ValueError, match="closed"):
        client.model()
