"""Real servers, on free ports."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[3]
BINARY = os.environ.get("SKEIN_TEST_BINARY", ROOT / "target/debug/skein")
PATIENCE = 120

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather", "parameters": CITY}
COUNT_TO_10 = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10."


@contextmanager
def serve(*options, workers=1, listen="127.0.0.1:0"):
    """Gives the address of a coordinator with the tiny model. Requests wait until its workers have loaded."""
    command = [BINARY, "serve", "--workers", str(workers), "--backend", "cpu", "--listen", listen, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("listening on "), "the server did not start"
            yield line.split()[2]
        finally:
            process.kill()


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
