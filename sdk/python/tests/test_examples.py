"""Runs each example as a user would, with the interpreter that SKEIN_TEST_PYTHON names."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import skein
from pool import PATIENCE, ROOT, TINY, serve, user


@pytest.fixture
def python(server, tmp_path):
    def python(*arguments, **variables):
        command = [os.environ.get("SKEIN_TEST_PYTHON", sys.executable), *arguments]
        env = {"SKEIN_SERVER": server} | variables
        done = subprocess.run(
            command, env=os.environ | env, cwd=tmp_path, capture_output=True, timeout=PATIENCE, check=False
        )
        assert (done.returncode, done.stderr.decode()) == (0, "")
        return done.stdout.decode().splitlines()

    return python


def example(name):
    return ROOT / "examples" / name


def test_the_package_says_that_it_is_typed(python):
    assert python("-c", "from importlib.resources import files; print((files('skein') / 'py.typed').is_file())") == [
        "True"
    ]


def test_the_manual_prints_what_it_says(python):
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "sdk/python/README.md").read_text("utf-8"), re.DOTALL))
    assert "".join(python("-c", code)) == "".join(re.findall(r"print\(.*  # (.*)", code)) != ""


def test_resume_chat(python):
    assert python(example("resume_chat.py"), "chat.id", "My name is Marika.")[0] == "Nice to meet you, Marika."
    answer, usage = python(example("resume_chat.py"), "chat.id", "What is my name?")
    assert answer == "Your name is Marika."
    assert int(re.match(r"\((\d+) of", usage)[1]) >= len(
        "User: My name is Marika.\n\nAssistant: Nice to meet you, Marika."
    )


def test_ask_document(python):
    questions = ["What is my name?", "Where do I live?"]
    size, *lines = python(example("ask_document.py"), example("transcript.txt"), *questions)
    answers = [re.fullmatch(r".*\? (.*) \((\d+) tokens read\)", line).groups() for line in lines]
    assert [answer for answer, _ in answers] == ["Your name is Marika.", "You live in Oslo."]
    assert all(int(read) < 60 < int(re.search(r"\d+", size)[0]) for _, read in answers)


def test_agent(python):
    call, answer, *report = python(example("agent.py"), "What is the weather in Oslo?")
    assert (call, answer) == ("get_weather({'city': 'Oslo'})", "It is -3 degrees in Oslo.")
    # The tiny model has never seen such a report, so only its form is sure.
    assert {key: type(value) for key, value in json.loads("".join(report)).items()} == {"city": str, "freezing": bool}


def test_classify(python):
    rows = [line.split("\t") for line in python(example("classify.py"), example("sums.txt"), "7", "12", "42")]
    assert [label for label, _, _ in rows] == ["42", "7", "12", "42"]
    assert [line for _, _, line in rows] == example("sums.txt").read_text().splitlines()


def test_persona(python, server, tmp_path):
    # The recurrent part of a saved state serves as a tuned one. An `.st` file has it transposed.
    with skein.Client(server) as client:
        turns = [*user("My name is Marika."), {"role": "assistant", "content": "Nice to meet you, Marika."}]
        saved = safetensors.numpy.load(client.export_state(client.create_state(turns)))
    tuned = {f"blocks.{layer}.att.time_state": saved[f"state.{layer}.wkv"].swapaxes(1, 2).copy() for layer in range(6)}
    safetensors.numpy.save_file(tuned, tmp_path / "marika.st")
    for _ in range(2):
        lines = python(example("persona.py"), "marika.st", "What is my name?")
        assert lines == ["Without it: You have not told me.", "As marika: Your name is Marika."]


def test_team_pool(python, tmp_path):
    # One adapter changes nothing, and the other swaps the logits of two digits.
    head = safetensors.numpy.load_file(TINY)["head.weight"].astype("float32")
    width = head.shape[1]
    digits = [ord(digit) + 1 for digit in "23"]
    swapped = head.copy()
    swapped[digits] = head[digits[::-1]]
    for name, change in ("same", 0 * head), ("swap", swapped - head):
        (tmp_path / name).mkdir()
        config = {"peft_type": "LORA", "r": width, "lora_alpha": width}
        (tmp_path / name / "adapter_config.json").write_text(json.dumps(config))
        factors = {"head.lora_A.weight": np.eye(width, dtype="float32"), "head.lora_B.weight": change}
        safetensors.numpy.save_file(factors, tmp_path / name / "adapter_model.safetensors")
    adapters = [f"{name}={tmp_path / name}" for name in ("same", "swap")]
    with serve("--api-key=member", "--admin-key=admin") as address:
        keys = {"SKEIN_API_KEY": "member", "SKEIN_ADMIN_KEY": "admin"}
        for _ in range(2):
            lines = python(example("team_pool.py"), "tiny", *adapters, SKEIN_SERVER=address, **keys)
            assert [re.sub(r" \([0-9a-f]{16}\)", "", line) for line in lines] == [
                "tiny: 42",
                "exact: 42",
                "compact: 42",
                "same: 42",
                "swap: 43",
                "house: Your name is Marika.",
            ]


def test_train(python):
    with serve() as address:
        lines = python(example("train.py"), TINY, "4", SKEIN_SERVER=address)
    steps = [re.fullmatch(r"step \d: weights (\w+), reward (\S+), logprob gap (\S+)", line).groups() for line in lines]
    fingerprints, rewards, gaps = zip(*steps, strict=True)
    assert len(set(fingerprints)) == 4
    assert float(rewards[-1]) > 1.5 * float(rewards[0])
    # The trainer's own head gives the server's logprobs, so each step sampled from the weights that it had written.
    assert max(map(float, gaps)) < 0.01
