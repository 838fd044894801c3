import anthropic
import pydantic
import pytest
from openai_contract import unknown_fields
from pool import CITY, COUNT_TO_10, PATIENCE, serve, user

TOOLS = [{"name": "get_weather", "description": "Get the weather", "input_schema": CITY}]
HELLO = {"model": "tiny", "max_tokens": 200, "messages": user("Hello")}
EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


def connect(address, **key):
    key = key or {"api_key": "unused"}
    return anthropic.Anthropic(base_url=f"http://{address}", max_retries=0, timeout=PATIENCE, **key)


@pytest.fixture
def claude(server):
    with connect(server) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, claude):
    """Each message must pass the package's types strictly. A stream is joined by its own helper."""

    def ask(messages, **options):
        options = HELLO | {"messages": user(messages) if isinstance(messages, str) else messages} | options
        if request.param == "streamed":
            with claude.messages.stream(**options) as stream:
                return stream.get_final_message()
        body = claude.messages.with_raw_response.create(**options).http_response.json()
        message = anthropic.types.Message.model_validate(body, strict=True)
        assert set(unknown_fields(message)) <= {"system_fingerprint"}
        return message

    return ask


def test_answers_and_counts_tokens(claude, ask):
    system = [{"type": "text", "text": "You are a helpful assistant.", "cache_control": {"type": "ephemeral"}}]
    message = ask("Count to 10.", system=system, metadata={"user_id": "u"})
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (COUNT_TO_10, "end_turn", None)
    count = claude.messages.count_tokens(model="tiny", system=system, messages=user("Count to 10."))
    prompt = "System: You are a helpful assistant.\n\nUser: Count to 10.\n\nAssistant: <think></think>\n"
    assert count.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens == len(prompt)


def test_says_why_a_reply_ended(ask):
    stopped, cut = ask("Count to 10.", stop_sequences=["9", ", 3"]), ask("Count to 10.", max_tokens=4)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("1, 2", "stop_sequence", ", 3")
    assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == ("1, 2", "max_tokens", 4)


def test_continues_an_answer(ask):
    assert ask([*user("Count to 5."), {"role": "assistant", "content": "1, 2, 3,"}]).content[0].text == " 4, 5."


@pytest.mark.parametrize("thinking", [{"type": "enabled", "budget_tokens": 100}, {"type": "adaptive"}])
def test_a_thought_is_a_block_that_can_be_sent_back(ask, thinking):
    first = ask("What is 478 + 365?", thinking=thinking)
    assert (first.content[0].thinking, first.content[1].text) == ("8+5=13, 7+6+1=14, 4+3+1=8", "843")
    assert first.content[0].signature
    history = [*user("What is 478 + 365?"), {"role": "assistant", "content": first.content}, *user("Count to 2.")]
    assert ask(history).content[0].text == "1, 2."


@pytest.mark.parametrize("choice", [{"type": "auto"}, {"type": "any"}, {"type": "tool", "name": "get_weather"}])
def test_calls_a_tool_and_reads_its_result(ask, choice):
    messages = user("What is the weather in Oslo?")
    first = ask(messages, tools=TOOLS, tool_choice=choice)
    [call] = first.content
    assert (call.name, call.input, first.stop_reason) == ("get_weather", {"city": "Oslo"}, "tool_use")
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": '{"temperature":-3}'}],
    }
    messages += [{"role": "assistant", "content": first.content}, *user([result])]
    assert ask(messages, tools=TOOLS).content[0].text == "It is -3 degrees in Oslo."


class Verdict(pydantic.BaseModel):
    freezing: bool


def test_parses_into_a_pydantic_model(claude):
    assert isinstance(claude.messages.parse(**HELLO, output_format=Verdict).parsed_output, Verdict)


def test_events_fit_their_types_and_come_in_order(claude):
    asked = HELLO | {"messages": user("What is the weather in Oslo?"), "thinking": {"type": "adaptive"}}
    events = [event.to_dict() for event in claude.messages.create(**asked, tools=TOOLS, stream=True)]
    unknown = [field for event in events for field in unknown_fields(EVENT.validate_python(event, strict=True))]
    assert unknown == ["system_fingerprint"]
    block = ["content_block_start", "content_block_stop"]
    names = [event["type"] for event in events if event["type"] != "content_block_delta"]
    assert names == ["message_start", *block, *block, "message_delta", "message_stop"]


def test_lists_the_model(claude):
    assert next(iter(claude.models.list())) == claude.models.retrieve("tiny")
    assert claude.models.retrieve("tiny").display_name == "tiny"


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "invalid_request_error", "web_search"),
        ({"messages": user([{"type": "image", "source": {}}])}, "invalid_request_error", "image"),
        ({"container": "c"}, "invalid_request_error", "container"),
        ({"max_tokens": 10**6}, "invalid_request_error", "--max-output-tokens"),
        ({"model": "another"}, "not_found_error", "tiny"),
        ({"system": "x" * (5 << 20)}, "request_too_large", "--max-request-bytes"),
    ],
)
def test_an_error_has_anthropics_shape(claude, fields, kind, words):
    with pytest.raises(anthropic.APIStatusError, match=words) as failure:
        claude.messages.create(**HELLO, extra_body=fields)
    assert (failure.value.body["type"], failure.value.body["error"]["type"]) == ("error", kind)


def test_takes_a_key_in_either_header_and_ends_a_failed_stream_with_an_error():
    with serve("--api-key", "key", "--cluster-token", "token", "--pipeline-timeout", "0.1", workers=0) as address:
        for key in {"api_key": "key"}, {"auth_token": "key"}:
            with connect(address, **key) as client, pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
                list(client.messages.create(**HELLO, stream=True))
        with connect(address) as client, pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            client.messages.create(**HELLO)
