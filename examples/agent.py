"""An agent that calls tools, and then answers in JSON that fits a schema.

python agent.py "What is the weather in Oslo?"
"""

import json
import sys

import skein

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS: list[skein.Tool] = [{"name": "get_weather", "description": "Get the weather", "parameters": CITY}]
REPORT = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "freezing": {"type": "boolean"}},
    "required": ["city", "freezing"],
    "additionalProperties": False,
}


def get_weather(city: str) -> dict[str, int]:
    """A stand-in for a weather service."""
    return {"temperature": -3 if city == "Oslo" else 18}


with skein.Client() as client:
    # The server's prefix cache reads only what is new in each round.
    messages: list[skein.Message] = [{"role": "user", "content": sys.argv[1]}]
    for _ in range(8):
        reply = client.chat(messages, tools=TOOLS)
        if not reply.tool_calls:
            break
        messages.append(reply.message)
        for call in reply.tool_calls:
            print(f"{call.name}({call.arguments})")
            messages.append({"role": "tool", "content": json.dumps(get_weather(**call.arguments))})

    print(reply.text)
    print(client.chat(messages, tools=TOOLS, tool_choice="none", schema=REPORT).text)
