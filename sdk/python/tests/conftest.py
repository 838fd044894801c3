import asyncio
import inspect
import os
from types import SimpleNamespace

import openai_contract
import pytest
import safetensors.numpy
import skein
import trustme
from pool import PATIENCE, TINY, Pool, serve

# The SDK and the server would both take settings from these.
for name in [name for name in os.environ if name.startswith("SKEIN_") and not name.startswith("SKEIN_TEST_")]:
    del os.environ[name]


@pytest.fixture(scope="session")
def server():
    with serve(workers=2) as address:
        yield address


@pytest.fixture(scope="session")
def pems(tmp_path_factory):
    """An authority, with a certificate for 127.0.0.1 and skein.test, and another authority."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    own = authority.issue_cert("127.0.0.1", "skein.test")
    files = {
        "ca": authority.cert_pem,
        "cert": own.cert_chain_pems[0],
        "key": own.private_key_pem,
        "stranger": trustme.CA().cert_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(folder / name)
    paths = SimpleNamespace(**{name: str(folder / name) for name in files})
    paths.options = ["--tls-ca", paths.ca, "--tls-cert", paths.cert, "--tls-key", paths.key]
    return paths


@pytest.fixture(scope="session")
def guarded(pems):
    """A server with TLS and two keys."""
    with serve(*pems.options, "--api-key", "first", "--api-key", "second") as address:
        yield address


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """The tiny model's shape and answers, with other weights: it is only half as sure of each token."""
    weights, file = safetensors.numpy.load_file(TINY), tmp_path_factory.mktemp("models") / "tuned.safetensors"
    weights["head.weight"] /= 2
    safetensors.numpy.save_file(weights, file)
    vocabulary = "".join(f"{byte + 1} {bytes([byte])!r} 1\n" for byte in range(256))
    file.with_name("rwkv_vocab.txt").write_text(vocabulary)
    return file


@pytest.fixture(scope="session")
def team(tuned, tmp_path_factory):
    """A server with the models `chat` and `tuned`, the admin key `admin`, and two keys of one owner among three."""
    keys = tmp_path_factory.mktemp("team") / "keys"
    keys.write_text("old research\nnew research\nother sales\n")
    with serve("--model=chat=tiny", f"--model=tuned={tuned}", f"--api-key=@{keys}", "--admin-key=admin") as address:
        yield address


@pytest.fixture
def pool(tmp_path):
    with Pool(tmp_path) as pool:
        pool.open()
        yield pool


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    """Makes clients. Every test that uses it runs on both kinds."""
    loop, clients = asyncio.new_event_loop(), []

    def connect(*arguments, timeout=PATIENCE, **options):
        if request.param == "blocking":
            clients.append(skein.Client(*arguments, timeout=timeout, **options))
        else:
            clients.append(Awaited(skein.AsyncClient(*arguments, timeout=timeout, **options), loop))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()


@pytest.fixture
def client(connect, server):
    return connect(server)


@pytest.fixture
def api(server):
    with openai_contract.connect(f"http://{server}") as api:
        yield api


class Awaited:
    """An asynchronous client or stream, whose coroutines are run on a real event loop."""

    def __init__(self, inner, loop):
        self.inner, self.loop = inner, loop

    def __getattr__(self, name):
        def call(*arguments, **options):
            result = getattr(self.inner, name)(*arguments, **options)
            if isinstance(result, skein.AsyncClient | skein.AsyncStream):
                return Awaited(result, self.loop)
            return self.loop.run_until_complete(result) if inspect.iscoroutine(result) else result

        return call

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.loop.run_until_complete(anext(self.inner))
        except StopAsyncIteration:
            raise StopIteration from None
