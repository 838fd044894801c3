"""Real servers, on free ports."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import skein

ROOT = Path(__file__).parents[3]
BINARY = os.environ.get("SKEIN_TEST_BINARY", ROOT / "target/debug/skein")
PATIENCE = 120
TINY = ROOT / "model/tiny/tiny.safetensors"

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather", "parameters": CITY}
COUNT_TO_10 = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10."


@contextmanager
def start(*arguments):
    """Gives the process of a coordinator or a worker, with its `address`."""
    with subprocess.Popen([BINARY, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("listening on "), "the server did not start"
            process.address = line.split()[2]
            yield process
        finally:
            process.kill()


@contextmanager
def serve(*options, workers=1, listen="127.0.0.1:0"):
    """Gives the address of a coordinator with the tiny model. Requests wait until its workers have loaded."""
    with start("serve", "--workers", str(workers), "--backend", "cpu", "--listen", listen, *options) as process:
        yield process.address


class Pool(ExitStack):
    """Two coordinators and a worker, each in its own process. With no prefix cache, a request's usage is always the same."""

    def __init__(self, store):
        super().__init__()
        self.options = ["serve", "--pool=test", f"--state-store={store}", "--listen=127.0.0.1:0", "--cache-slots=0"]

    def open(self):
        self.leader = self.enter_context(start(*self.options))
        with skein.Client(self.leader.address, timeout=PATIENCE) as client:
            wait_until(lambda: client.status().leader)
        self.follower = self.enter_context(start(*self.options))
        self.addresses = f"{self.leader.address},{self.follower.address}"
        join = ["worker", "--backend=cpu", "--listen=127.0.0.1:0", f"--coordinator={self.addresses}"]
        self.worker = self.enter_context(start(*join))
        self.status = self.enter_context(skein.Client(self.follower.address, timeout=PATIENCE)).status
        wait_until(lambda: self.status().ready)

    def kill_leader(self, running):
        """The worker stands still meanwhile, so that this many sequences are sure to be cut off."""
        self.worker.send_signal(signal.SIGSTOP)
        assert self.status().running == running
        self.leader.kill()
        self.worker.send_signal(signal.SIGCONT)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def user(text):
    return [{"role": "user", "content": text}]


def ids(text):
    """The tiny model's vocabulary."""
    return [byte + 1 for byte in text.encode()]
