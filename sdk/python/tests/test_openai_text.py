"""Completions and embeddings."""

import json
import math
import subprocess

import openai
import pytest
from pool import BINARY, PATIENCE, ids

COUNTING = "User: Count to 30.\n\nAssistant: 1, 2,"
ADDING = "User: What is 12 + 30?\n\nAssistant:"


def test_completes_sixteen_tokens_by_default(api):
    completion = api.completions.create(model="tiny", prompt=COUNTING)
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == (" 3, 4, 5, 6, 7, ", "length")
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (len(COUNTING), 16)


@pytest.mark.parametrize("form", [str, ids])
def test_takes_several_prompts_as_text_or_ids(api, form):
    assert api.completions.create(model="tiny", prompt=form(ADDING), stop="\n").choices[0].text == " 42"
    asked = {"model": "tiny", "prompt": [form(COUNTING), form(ADDING)], "max_tokens": 3, "n": 2}
    completion, texts = api.completions.create(**asked), [" 3,", " 3,", " 42", " 42"]
    assert [(choice.index, choice.text) for choice in completion.choices] == list(enumerate(texts))
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (len(COUNTING + ADDING), 12)
    *chunks, last = api.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0] for chunk in chunks]
    assert ["".join(piece.text for piece in pieces if piece.index == index) for index in range(4)] == texts
    assert last.usage.total_tokens == completion.usage.total_tokens


@pytest.mark.parametrize("more", [0, 1])
def test_an_echo_has_the_log_probabilities_of_skein_score(api, server, more):
    text = "It is a truth, naïvely"
    command = [BINARY, "score", "--server", server, "--json", "--tokens", ",".join(map(str, ids(text)))]
    scores = json.loads(subprocess.check_output(command, timeout=PATIENCE))["logprobs"]
    asked = {"model": "tiny", "prompt": ids(text), "echo": True, "logprobs": 2, "max_tokens": more, "temperature": 0}
    [choice] = api.completions.create(**asked).choices
    logprobs, count = choice.logprobs, len(ids(text))
    assert choice.text[: len(text)] == text and len(choice.text) == len(text) + more
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:count] == pytest.approx(scores, rel=1e-6)
    assert {len(column) for column in logprobs.model_dump().values()} == {count + more}
    places = zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, logprobs.text_offset, strict=True)
    for token, logprob, top, offset in list(places)[1:]:
        assert top[token] == logprob and len(top) in (2, 3)
        assert token.startswith("bytes:") or choice.text[offset] == token


def test_the_reply_after_an_echo_does_not_read_the_prompt_again(api):
    asked = {"model": "tiny", "prompt": "User: Count to 17.\n\nAssistant: 1, 2,", "max_tokens": 3, "logprobs": 0}
    completion = api.completions.create(**asked, echo=True)
    assert completion.choices[0].text == asked["prompt"] + " 3,"
    assert completion.usage.prompt_tokens_details.cached_tokens == len(asked["prompt"]) - 1


def test_serves_the_tokenizer_as_lm_eval_asks_for_it(server):
    with openai.OpenAI(base_url=f"http://{server}", api_key="unused") as root:
        end = root.get("/tokenizer_info", cast_to=object)["eos_token"]
        for text, tokens in ("naïve", ids("naïve")), (end, [0]):
            body = {"prompt": text, "add_special_tokens": False}
            assert root.post("/tokenize", body=body, cast_to=object)["tokens"] == tokens
        assert root.post("/detokenize", body={"tokens": ids("naïve")}, cast_to=object)["prompt"] == "naïve"


def test_embeds_text_and_ids_in_both_encodings(api):
    floats = api.embeddings.create(model="tiny", input=["geese", "ducks"], encoding_format="float")
    geese, ducks = (each.embedding for each in floats.data)
    assert [each.index for each in floats.data] == [0, 1] and floats.usage.total_tokens == 10
    assert len(geese) == 192 and geese != ducks and math.hypot(*geese) == pytest.approx(1)
    for form in "geese", ids("geese"), [ids("geese")]:
        assert api.embeddings.create(model="tiny", input=form).data[0].embedding == pytest.approx(geese, rel=1e-6)
