"""Popular frameworks at their defaults: each streams, runs a tool loop, and gets structured output."""

import asyncio
import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest
from pool import COUNT_TO_10, PATIENCE, WEATHER, user

# These are read when the packages are imported. Without them, some would fetch price lists or send traces.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "HF_HUB_OFFLINE": "1",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}

# The frameworks warn of their own affairs, such as the connections that they leave open.
pytestmark = pytest.mark.filterwarnings("ignore")

COUNT = "Count to 10."
OSLO = "What is the weather in Oslo?"
COLD = "It is -3 degrees in Oslo."

refused_hosts = []


def allow_only_loopback(event, arguments):
    """It runs before the lookup or the connection, so nothing leaves this machine."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        refused_hosts.append(host)
        raise PermissionError(f"{host} is not loopback")


@pytest.fixture(scope="module", autouse=True)
def guard():
    # A hook cannot be removed, so it is given a switch.
    switch = [True]
    sys.addaudithook(lambda event, arguments: switch and allow_only_loopback(event, arguments))
    yield
    switch.clear()


@pytest.fixture(autouse=True)
def settings(server, monkeypatch):
    """All that a user sets."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://{server}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://{server}")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    yield
    # Later, what they have left open would warn in another test.
    gc.collect()
    assert not refused_hosts


class Verdict(pydantic.BaseModel):
    freezing: bool


def get_weather(city: str) -> str:
    """Get the weather"""
    assert city == "Oslo"
    return '{"temperature":-3}'


def test_openai_agents():
    from agents import Agent, Runner, function_tool

    async def run():
        agent = Agent(name="a", model="tiny")
        events = Runner.run_streamed(agent, COUNT).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        assert "".join(event.delta for event in raw if event.type == "response.output_text.delta") == COUNT_TO_10
        assert (await Runner.run(agent.clone(tools=[function_tool(get_weather)]), OSLO)).final_output == COLD
        assert isinstance((await Runner.run(agent.clone(output_type=Verdict), OSLO)).final_output, Verdict)

    asyncio.run(run())


@pytest.mark.parametrize("model", ["openai:tiny", "openai-chat:tiny", "anthropic:tiny"])
def test_pydantic_ai(model):
    from pydantic_ai import Agent

    async def run():
        async with Agent(model).run_stream(COUNT) as stream:
            assert "".join([text async for text in stream.stream_text(delta=True)]) == COUNT_TO_10
        assert (await Agent(model, tools=[get_weather]).run(OSLO)).output == COLD
        assert isinstance((await Agent(model, output_type=Verdict).run(OSLO)).output, Verdict)

    asyncio.run(run())


@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}])
def test_langchain(options):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="tiny", **options)
    assert "".join(chunk.text for chunk in model.stream(COUNT)) == COUNT_TO_10
    weather = tool(get_weather)
    asked = model.bind_tools([weather]).invoke(OSLO)
    assert model.bind_tools([weather]).invoke([OSLO, asked, *map(weather.invoke, asked.tool_calls)]).text == COLD
    assert isinstance(model.with_structured_output(Verdict).invoke(OSLO), Verdict)


def test_langchain_embeds_text_once_it_is_told_not_to_tokenize(api):
    from langchain_openai import OpenAIEmbeddings

    vector = OpenAIEmbeddings(model="tiny", check_embedding_ctx_length=False).embed_query("geese")
    assert vector == pytest.approx(api.embeddings.create(model="tiny", input="geese").data[0].embedding)


def test_litellm():
    from litellm import completion

    chunks = completion("openai/tiny", user(COUNT), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == COUNT_TO_10
    tools = [{"type": "function", "function": WEATHER}]
    asked = completion("openai/tiny", user(OSLO), tools=tools).choices[0].message
    [call] = asked.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": get_weather(**json.loads(call.function.arguments))}
    assert completion("openai/tiny", [*user(OSLO), asked, result], tools=tools).choices[0].message.content == COLD
    Verdict.model_validate_json(
        completion("openai/tiny", user(OSLO), response_format=Verdict).choices[0].message.content
    )


@pytest.mark.parametrize("provider", ["responses", "chat", "compatible", "anthropic"])
def test_vercel_ai_sdk(server, provider):
    script = Path(__file__).with_name("vercel") / "run.mjs"
    seen = json.loads(subprocess.check_output(["node", script, f"http://{server}/v1", provider], timeout=PATIENCE))
    assert (seen["streamed"], seen["afterTool"], seen["name"]) == (COUNT_TO_10, COLD, "Your name is Marika.")
    assert isinstance(Verdict(**seen["structured"]), Verdict) and seen["refusedHosts"] == []
