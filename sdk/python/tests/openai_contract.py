"""Makes `openai` clients that hold every response against OpenAI's contract.

The package itself takes nearly anything. Here each body must pass its types strictly, with no field that they lack but
Skein's documented ones. If SKEIN_TEST_OPENAPI names `openapi.json` from the repository openai/openai-openapi, each body
must fit that too.
"""

import functools
import json
import os
from pathlib import Path

import jsonschema
import openai
import pydantic
from openai import types
from pool import PATIENCE

# By `object`: the package's type, and the name of the specification's schema.
KINDS = {
    "chat.completion": (types.chat.ChatCompletion, "CreateChatCompletionResponse"),
    "chat.completion.chunk": (types.chat.ChatCompletionChunk, "CreateChatCompletionStreamResponse"),
    "text_completion": (types.Completion, "CreateCompletionResponse"),
    "embeddings": (types.CreateEmbeddingResponse, "CreateEmbeddingResponse"),
    "model": (types.Model, "Model"),
    "response": (types.responses.Response, "Response"),
    "response.input_tokens": (types.responses.InputTokenCountResponse, "TokenCountsResource"),
    "event": (types.responses.ResponseStreamEvent, "ResponseStreamEvent"),
    "error": (types.ErrorObject, "Error"),
}
# OpenAI itself sends `store`, and an event's `name`, which its package's types may lack.
EXTENSIONS = {"reasoning_content", "state", "save_error", "store", "name"}
EXTENSIONS |= {"system_fingerprint", "prompt_token_ids", "token_ids", "token_logprobs", "token_forced"}


def connect(url, key="unused", **transport):
    http = openai.DefaultHttpxClient(event_hooks={"response": [check_response]}, **transport)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE, http_client=http)


def check_response(response):
    text = response.read().decode()
    if response.headers["content-type"] == "text/event-stream":
        *events, rest = (event for event in text.split("\n\n") if not event.startswith(":"))
        assert rest == ""
        (check_events if response.url.path == "/v1/responses" else check_chunks)(events)
        return

    assert response.headers["content-type"] == "application/json"
    body = json.loads(text)
    if response.is_error:
        assert set(body["error"]) == {"message", "type", "param", "code"}
        check("error", body["error"])
    elif response.url.path.startswith("/v1/states"):
        assert body["object"] in ("state", "list")
    elif response.request.method == "DELETE":
        assert (body["object"], body["deleted"]) == ("response", True)
    elif response.url.path == "/v1/models":
        assert body["object"] == "list"
        for model in body["data"]:
            check("model", model)
    elif response.url.path != "/v1/embeddings":
        check(body["object"], body)
    # The contract knows only lists of numbers, although the package asks for base64.
    elif json.loads(response.request.content).get("encoding_format") != "base64":
        check("embeddings", body)


def check_chunks(events):
    assert events.pop() == "data: [DONE]"
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    for chunk in chunks:
        check(chunk["object"], chunk, is_chunk=True)


def check_events(events):
    for number, event in enumerate(events):
        name, data = event.split("\n")
        body = json.loads(data.removeprefix("data: "))
        assert (name, body["sequence_number"]) == (f"event: {body['type']}", number)
        check("event", body)


def check(kind, body, is_chunk=False):
    if kind == "text_completion":
        fill_gaps(body, is_chunk)
    model, schema = KINDS[kind]
    assert set(unknown_fields(adapter(model).validate_python(body, strict=True))) <= EXTENSIONS
    if components := specification():
        jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{schema}", "components": components}).validate(
            body
        )


adapter = functools.cache(pydantic.TypeAdapter)


def fill_gaps(completion, is_chunk):
    """The contract of completions has no room for the nulls of a stream, nor for an echoed prompt's first token."""
    if is_chunk and completion.get("usage") is None:
        completion.pop("usage", None)
    for choice in completion["choices"]:
        if is_chunk:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        if (logprobs := choice["logprobs"]) and logprobs["token_logprobs"][:1] == [None]:
            logprobs["token_logprobs"][0], logprobs["top_logprobs"][0] = 0.0, {}


def unknown_fields(value):
    if isinstance(value, pydantic.BaseModel):
        yield from value.model_extra
        value = [getattr(value, name) for name in type(value).model_fields]
    for part in value if isinstance(value, list) else ():
        yield from unknown_fields(part)


@functools.cache
def specification():
    def modernize(schema):
        """It still has OpenAPI 3.0's `nullable` in places."""
        return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema

    path = os.environ.get("SKEIN_TEST_OPENAPI")
    return path and json.loads(Path(path).read_bytes(), object_hook=modernize)["components"]
