import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
import skein
from pool import COUNT_TO_10, WEATHER, user, wait_until

TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(params=["whole", "streamed"])
def chat(request, api):
    """A stream is joined by the package's own helper, and must then pass for a whole completion."""

    def chat(messages, model="tiny", **options):
        options |= {"model": model, "messages": user(messages) if isinstance(messages, str) else messages}
        if request.param == "whole":
            return api.chat.completions.create(**options)
        joined = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in api.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}):
            joined.handle_chunk(chunk)
        return joined.current_completion_snapshot

    return chat


def test_answers_and_counts_tokens(chat):
    completion = chat("Repeat: 世界 🚀 über", temperature=0)
    [choice], usage = completion.choices, completion.usage
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "世界 🚀 über", "stop")
    assert usage.prompt_tokens == len("User: Repeat: 世界 🚀 über\n\nAssistant: <think></think>\n".encode())
    assert usage.total_tokens - usage.prompt_tokens == usage.completion_tokens >= len("世界 🚀 über".encode())


def test_ends_at_a_stop_or_a_length(chat):
    for options, text, reason in [
        ({"stop": ", 3"}, "1, 2", "stop"),
        ({"stop": ["9", "2"]}, "1, ", "stop"),
        ({"max_tokens": 4}, "1, 2", "length"),
        ({"max_completion_tokens": 1}, "1", "length"),
        ({"max_tokens": len(COUNT_TO_10 + "\n\nUs")}, COUNT_TO_10, "length"),
    ]:
        [choice] = chat("Count to 10.", **options).choices
        assert (choice.message.content, choice.finish_reason) == (text, reason)


def test_a_chat_that_is_sent_again_is_cached(chat):
    parts = [{"type": "text", "text": "My name is Marika."}]
    messages = [{"role": "developer", "content": "You are a helpful assistant."}, *user(parts)]
    first = chat(messages)
    second = chat([*messages, first.choices[0].message, *user("What is my name?")])
    assert second.choices[0].message.content == "Your name is Marika."
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - len(" <think></think>\n")


def test_reasoning_has_its_own_field(chat):
    message = chat("What is 478 + 365?", extra_body={"think": True}).choices[0].message
    assert (message.reasoning_content, message.content) == ("8+5=13, 7+6+1=14, 4+3+1=8", "843")
    for effort, thinks in [("none", False), ("low", True), ("max", True)]:
        completion = chat("Repeat: wild geese", reasoning_effort=effort)
        message, details = completion.choices[0].message, completion.usage.completion_tokens_details
        assert (message.content, hasattr(message, "reasoning_content")) == ("wild geese", thinks)
        assert details.reasoning_tokens == (len(">I copy the text.</think>") if thinks else 0)


def test_calls_a_tool_and_reads_its_result(chat):
    messages = user("What is the weather in Oslo?")
    [choice] = chat(messages, tools=TOOLS).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"temperature":-3}'}
    for turn in choice.message, choice.message.model_dump():
        assert chat([*messages, turn, result], tools=TOOLS).choices[0].message.content == "It is -3 degrees in Oslo."
    assert chat("What is 2 + 3?", tools=TOOLS).choices[0].message.content == "5"


def test_honours_the_tool_choice(chat):
    assert not chat("What is the weather in Oslo?", tools=TOOLS, tool_choice="none").choices[0].message.tool_calls
    wave = {"type": "function", "function": {"name": "wave"}}
    for options in {"tools": [wave], "tool_choice": "required"}, {"tools": [*TOOLS, wave], "tool_choice": wave}:
        [call] = chat("What is the weather in Oslo?", max_tokens=100, **options).choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("wave", {})


def test_gives_log_probabilities(chat):
    places = chat("Repeat: über", logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert b"".join(bytes(place.bytes) for place in places) == "über".encode()
    for place in places:
        top = [entry.logprob for entry in place.top_logprobs]
        assert len(top) == 3 and top == sorted(top, reverse=True) and top[0] == place.logprob <= 0


def test_draws_several_choices_that_a_seed_repeats(chat):
    first, second = (chat("Tell me a story.", n=3, seed=-7, temperature=2, top_p=1, max_tokens=12) for _ in range(2))
    texts = [choice.message.content for choice in first.choices]
    assert len(set(texts)) == 3 and texts == [choice.message.content for choice in second.choices]
    assert [choice.index for choice in first.choices] == [0, 1, 2]
    assert first.usage.prompt_tokens == chat("Tell me a story.", max_tokens=1).usage.prompt_tokens
    assert first.usage.completion_tokens == 36


def test_takes_biases_and_fields_that_change_nothing(chat):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "verbosity": "medium"}
    completion = chat("Hello", logit_bias={str(ord("z") + 1): 100}, max_tokens=3, **harmless)
    assert completion.choices[0].message.content == "zzz"


def test_a_named_state_is_a_model(api, chat):
    asked = {
        "model": "tiny",
        "messages": user("My name is Marika."),
        "extra_body": {"save_state": {"name": "acquainted"}},
    }
    *_, last = api.chat.completions.create(**asked, stream=True)
    assert last.choices[0].state == api.chat.completions.create(**asked).choices[0].state == "acquainted"
    assert {"tiny", "acquainted"} <= {model.id for model in api.models.list()}
    assert api.models.retrieve("acquainted").id == "acquainted"
    for options in {"model": "acquainted"}, {"extra_body": {"state": "acquainted"}}:
        assert chat("What is my name?", **options).choices[0].message.content == "Your name is Marika."


class Wind(pydantic.BaseModel):
    force: int = pydantic.Field(ge=0, le=12)
    quarter: Literal["north", "south"] | None


class Report(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)
    freezing: bool
    winds: list[Wind] = pydantic.Field(min_length=1, max_length=2)


class Place(pydantic.BaseModel):
    city: str


def test_parses_replies_and_calls_into_pydantic_models(api):
    asked = {"model": "tiny", "messages": user("What is the weather in Oslo?"), "temperature": 0, "max_tokens": 300}
    report = api.chat.completions.parse(**asked, response_format=Report).choices[0].message.parsed
    assert isinstance(report, Report)
    with api.chat.completions.stream(**asked, response_format=Report) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == report
    with pytest.raises(openai.LengthFinishReasonError):
        api.chat.completions.parse(**asked | {"max_tokens": 3}, response_format=Report)

    tools = [openai.pydantic_function_tool(Place, name="get_weather", description="Get the weather")]
    message = api.chat.completions.parse(**asked, tools=tools, tool_choice="required").choices[0].message
    assert message.tool_calls[0].function.parsed_arguments == Place(city="Oslo")
    asked["messages"] += [
        message,
        {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": '{"temperature":-3}'},
    ]
    assert "-3 degrees" in api.chat.completions.parse(**asked, tools=tools).choices[0].message.content


def test_json_mode_begins_an_object(chat):
    assert chat("Hello", response_format={"type": "json_object"}, max_tokens=8).choices[0].message.content[0] == "{"


def test_usage_comes_last_and_only_if_asked_for(api):
    asked = {"model": "tiny", "messages": user("Count to 10."), "stream": True}
    *chunks, last = api.chat.completions.create(**asked, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == COUNT_TO_10
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert last.choices == [] and last.usage and not any(chunk.usage for chunk in chunks)
    assert all(chunk.choices and not chunk.usage for chunk in api.chat.completions.create(**asked))


def test_chunks_come_before_the_end_and_hanging_up_stops_the_work(server):
    async def hang_up(watcher):
        async with openai.AsyncOpenAI(base_url=f"http://{server}/v1", api_key="unused") as api:
            endless = {"max_tokens": 60_000, "logit_bias": {"100": 100}, "stream": True}
            async with await api.chat.completions.create(model="tiny", messages=user("Hello"), **endless) as stream:
                assert (await anext(stream)).choices[0].finish_reason is None
                wait_until(lambda: watcher.status().running == 1)

    with skein.Client(server) as watcher:
        asyncio.run(hang_up(watcher))
        wait_until(lambda: watcher.status().running == 0)
