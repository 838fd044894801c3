import json
import shutil

import openai
import pydantic
import pytest
from openai_contract import connect
from pool import COUNT_TO_10, ROOT, WEATHER, serve, user, wait_until

TOOLS = [{"type": "function", **WEATHER}]
MARIKA = {"model": "tiny", "input": "My name is Marika."}
WHO = {"model": "tiny", "input": "What is my name?"}


@pytest.fixture(params=["whole", "streamed"])
def respond(request, api):
    """A stream goes through the package's own helper, and its deltas must add up to its last response."""

    def respond(input, **options):
        if request.param == "whole":
            return api.responses.create(model="tiny", input=input, **options)
        with api.responses.stream(model="tiny", input=input, **options) as stream:
            *events, last = stream
        for index, item in enumerate(last.response.output):
            own = [event for event in events if getattr(event, "output_index", None) == index]
            assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
            assert (own[-1].item.id, own[-1].item.status) == (item.id, item.status)
            whole = item.arguments if item.type == "function_call" else (item.content or item.summary)[0].text
            assert "".join(getattr(event, "delta", "") for event in own) == whole
        assert last.type == f"response.{last.response.status}"
        return last.response

    return respond


def test_answers_and_counts_tokens(api, respond):
    response = respond("Count to 10.", instructions="You are a helpful assistant.", metadata={"a": "b"})
    assert (response.output_text, response.status, response.metadata) == (COUNT_TO_10, "completed", {"a": "b"})
    count = api.responses.input_tokens.count(model="tiny", input="Count to 10.", instructions=response.instructions)
    prompt = "System: You are a helpful assistant.\n\nUser: Count to 10.\n\nAssistant: <think></think>\n"
    assert count.input_tokens == response.usage.input_tokens == len(prompt)


def test_a_reply_that_is_cut_off_is_incomplete(respond):
    response = respond("Count to 10.", max_output_tokens=4)
    assert (response.output_text, response.output[0].status, response.status) == ("1, 2", "incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("summary", [None, "auto"])
def test_a_thought_is_an_item(respond, summary):
    response = respond("What is 478 + 365?", reasoning={"effort": "high", "summary": summary})
    [thought] = response.output[0].summary if summary else response.output[0].content
    assert (thought.text, response.output_text) == ("8+5=13, 7+6+1=14, 4+3+1=8", "843")
    assert response.usage.output_tokens_details.reasoning_tokens == len(f">{thought.text}</think>")


def test_a_tool_loop_goes_on_by_items_references_or_the_previous_id(respond):
    question = user("What is the weather in Oslo?")
    first = respond(question, tools=TOOLS)
    [call] = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": '{"temperature":-3}'}
    replies = [
        respond([*question, call, result], tools=TOOLS),
        respond([*question, {"type": "item_reference", "id": call.id}, result], tools=TOOLS),
        respond([result], tools=TOOLS, previous_response_id=first.id),
    ]
    assert {reply.output_text for reply in replies} == {"It is -3 degrees in Oslo."}
    assert len({reply.usage.input_tokens for reply in replies}) == 1


class Sum(pydantic.BaseModel):
    total: int = pydantic.Field(ge=0, le=999)


def test_parses_into_a_pydantic_model(api):
    asked = {"model": "tiny", "input": "What is 12 + 30?", "text_format": Sum, "temperature": 0}
    parsed = api.responses.parse(**asked).output_parsed
    with api.responses.stream(**asked) as stream:
        assert isinstance(parsed, Sum) and stream.get_final_response().output_parsed == parsed


def test_json_on_several_lines_does_not_break_the_events(api):
    body = {"input": "Hi", "stream": True, "max_output_tokens": 1, "tools": TOOLS, "metadata": {"a": "b"}}
    options = {"headers": {"Content-Type": "application/json"}}
    events = api.post("/responses", content=json.dumps(body, indent=2).encode(), cast_to=str, options=options)
    assert "event: response.incomplete" in events


def test_continuing_reads_only_the_last_answer_and_the_new_turn(respond):
    response = respond("My name is Marika.")
    for question, answer in ("What is 1 + 1?", "2"), ("What is my name?", "Your name is Marika."):
        before, response = response, respond(question, previous_response_id=response.id)
        assert (response.output_text, response.previous_response_id) == (answer, before.id)
        cached = response.usage.input_tokens_details.cached_tokens
        assert cached >= before.usage.input_tokens - len(" <think></think>\n")


def test_a_response_can_be_fetched_and_deleted(api):
    first = api.responses.create(**MARIKA)
    second = api.responses.create(**WHO, previous_response_id=first.id)
    assert api.responses.retrieve(first.id) == first
    api.responses.delete(first.id)
    assert api.responses.create(**WHO, previous_response_id=second.id).output_text == "Your name is Marika."
    for missing in first.id, api.responses.create(**MARIKA, store=False).id, "resp_..":
        for call in api.responses.retrieve, api.responses.delete:
            with pytest.raises(openai.NotFoundError):
                call(missing)
        with pytest.raises(openai.NotFoundError) as failure:
            api.responses.create(**WHO, previous_response_id=missing)
        assert failure.value.code == "previous_response_not_found"


def test_a_response_belongs_to_its_key_on_every_coordinator(tmp_path):
    shared = ["--state-store", tmp_path, "--api-key", "first"]
    with (
        serve(*shared) as one,
        serve("--api-key", "second", *shared) as other,
        connect(f"http://{one}", "first") as here,
        connect(f"http://{other}", "first") as there,
    ):
        first = here.responses.create(**MARIKA)
        assert there.responses.create(**WHO, previous_response_id=first.id).output_text == "Your name is Marika."
        stranger = there.with_options(api_key="second")
        for call in (
            lambda: stranger.responses.retrieve(first.id),
            lambda: stranger.responses.delete(first.id),
            lambda: stranger.responses.create(model="tiny", input=[{"id": first.output[0].id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                call()
        with pytest.raises(openai.AuthenticationError):
            there.with_options(api_key="third").responses.retrieve(first.id)


def is_stored(api, response):
    try:
        return api.responses.retrieve(response.id) == response
    except openai.NotFoundError:
        return False


def test_responses_expire_and_are_swept(tmp_path):
    with serve("--state-store", tmp_path, "--response-ttl", "5") as address, connect(f"http://{address}") as api:
        response = api.responses.create(**MARIKA)
        assert response.store
        wait_until(lambda: not is_stored(api, response))
    with serve("--state-store", tmp_path, workers=0):
        wait_until(lambda: not list(tmp_path.rglob("resp_*")))


def test_the_oldest_responses_make_room_and_one_that_cannot_be_stored_says_so():
    with serve("--response-quota-bytes", "32KiB") as address, connect(f"http://{address}") as api:
        oldest, *newer = (api.responses.create(**MARIKA) for _ in range(3))
        wait_until(lambda: not is_stored(api, oldest))
        assert all(is_stored(api, response) for response in newer)
        large = api.responses.create(**MARIKA, metadata={"note": "x" * 40_000})
        assert large.output_text and not large.store and "--response-quota-bytes" in large.save_error


def test_the_first_stored_format_is_still_read_and_damage_is_reported(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/responses", tmp_path, dirs_exist_ok=True)
    [file] = tmp_path.rglob("resp_*.json")
    with serve("--state-store", tmp_path) as address, connect(f"http://{address}") as api:
        assert api.responses.retrieve(file.stem).output_text == "Nice to meet you, Marika."
        assert api.responses.create(**WHO, previous_response_id=file.stem).output_text == "Your name is Marika."
        file.write_text(file.read_text().replace("Marika", "Monika", 1))
        with pytest.raises(openai.InternalServerError, match="damaged"):
            api.responses.create(**WHO, previous_response_id=file.stem)
        api.responses.delete(file.stem)
        assert not file.exists()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"input": user([{"type": "input_image", "image_url": "data:,"}])}, r"input\[0\].content\[0\].type"),
        ({"input": user("Hi") * 5000}, "--max-messages"),
        ({"max_output_tokens": 10**6}, "--max-output-tokens"),
    ],
)
def test_what_cannot_be_honoured_is_named(api, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        api.responses.create(**MARIKA, extra_body=fields)


def test_a_stream_that_fails_ends_with_a_failed_response():
    with serve("--pipeline-timeout", "0.1", workers=0) as address, connect(f"http://{address}") as api:
        *_, last = api.responses.create(**MARIKA, stream=True)
        assert (last.type, last.response.error.code) == ("response.failed", "server_error")
