import ssl
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import skein
from openai_contract import connect
from pool import serve, user, wait_until

HELLO = {"model": "tiny", "messages": user("Hello"), "max_tokens": 4}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "needs a message"),
        ({"messages": user([IMAGE])}, r"messages\[0\].content\[0\].type"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"max_tokens": 10**6}, "--max-output-tokens"),
        ({"n": 1000}, "--max-replies"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"logit_bias": {"260": 1}}, "260"),
        ({"tool_choice": "required"}, "no such tool"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "bird"}}}},
            "bird",
        ),
        ({"web_search_options": {}}, "web_search_options"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"temprature": 0}, "temprature"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"min_tokens": 5}, "min_tokens"),
        ({"stop_token_ids": [260]}, "260"),
        ({"regex": "a?" * 32_000}, "too complex"),
        ({"regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    ],
)
def test_a_chat_that_cannot_be_honoured_is_a_bad_request(api, fields, words, stream):
    with pytest.raises(openai.BadRequestError) as failure:
        api.chat.completions.create(**HELLO, stream=stream, extra_body=fields)
    assert failure.value.type == "invalid_request_error"
    failure.match(words)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": [260]}, "260"),
        ({"prompt": [260], "echo": True, "max_tokens": 0}, "260"),
        ({"prompt": [1], "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"input": ""}, "empty"),
        ({"input": "a", "dimensions": 8}, "dimensions"),
    ],
)
def test_so_are_such_completions_and_embeddings(api, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        (api.completions if "prompt" in fields else api.embeddings).create(model="tiny", **fields)


def test_an_unknown_model_or_route_is_not_found(api):
    for call in (
        lambda: api.models.retrieve("org/gpt"),
        lambda: api.chat.completions.create(**HELLO | {"model": "org/gpt"}),
    ):
        with pytest.raises(openai.NotFoundError, match="tiny") as failure:
            call()
        assert failure.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="no such route"):
        api.moderations.create(model="tiny", input="Hello")


def test_a_huge_request_is_too_large(api):
    with pytest.raises(openai.APIStatusError, match="--max-request-bytes") as failure:
        api.completions.create(model="tiny", prompt="x" * (5 << 20))
    assert failure.value.status_code == 413
    with pytest.raises(openai.APIStatusError, match="--max-request-bytes") as failure:
        api.responses.create(model="tiny", input="x" * (5 << 20))
    assert failure.value.status_code == 413


def test_a_full_queue_is_a_rate_limit():
    with (
        ThreadPoolExecutor(1) as thread,
        serve("--max-queued-requests", "1", workers=0) as address,
        connect(f"http://{address}") as api,
        skein.Client(address, retries=0) as client,
    ):
        thread.submit(client.chat, "Hello")
        wait_until(lambda: client.status().waiting == 1)
        for stream in False, True:
            with pytest.raises(openai.RateLimitError, match="--max-queued-requests") as failure:
                api.chat.completions.create(**HELLO, stream=stream)
            assert failure.value.response.headers["x-should-retry"] == "true"
            with pytest.raises(openai.RateLimitError, match="--max-queued-requests"):
                api.responses.create(model="tiny", input="Hello", stream=stream)
            other = anthropic.Anthropic(base_url=f"http://{address}", api_key="unused", max_retries=0)
            with other, pytest.raises(anthropic.RateLimitError, match="--max-queued-requests"):
                other.messages.create(model="tiny", messages=HELLO["messages"], max_tokens=4, stream=stream)


def test_a_pool_with_no_workers_is_a_server_error():
    with serve("--pipeline-timeout", "0.1", workers=0) as address:
        with (
            connect(f"http://{address}") as api,
            pytest.raises(openai.InternalServerError, match="pipeline") as failure,
        ):
            api.chat.completions.create(**HELLO)
        assert failure.value.status_code == 503
        # A stream may have begun by then, so that its error is an event.
        unchecked = openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused", max_retries=0)
        with unchecked, pytest.raises(openai.APIError, match="pipeline"):
            list(unchecked.chat.completions.create(**HELLO, stream=True))


def test_takes_keys_over_tls(guarded, pems):
    url, trusted = f"https://{guarded}", ssl.create_default_context(cafile=pems.ca)
    with connect(url, "first", verify=trusted) as api:
        saved = api.chat.completions.create(**HELLO, extra_body={"save_state": {"name": "private"}})
        assert saved.choices[0].message.content == "I am"
        with pytest.raises(openai.NotFoundError):
            api.with_options(api_key="second").models.retrieve("private")
        wrong = api.with_options(api_key="third")
        for call in wrong.models.list, lambda: wrong.chat.completions.create(**HELLO):
            with pytest.raises(openai.AuthenticationError) as failure:
                call()
            assert failure.value.code == "invalid_api_key"
    wary = connect(url, "first", verify=ssl.create_default_context(cafile=pems.stranger))
    with wary, pytest.raises(openai.APIConnectionError):
        wary.models.list()
