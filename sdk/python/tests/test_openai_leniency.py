"""What clients of other servers send: their extra fields, their histories and their schemas."""

import json
import re

import anthropic
import openai
import pytest
import skein
from pool import CITY, COUNT_TO_10, WEATHER, ids, user

TOOLS = [{"type": "function", "function": WEATHER}]
OSLO = user("What is the weather in Oslo?")


@pytest.fixture
def chat(api):
    def chat(messages, /, **fields):
        messages = user(messages) if isinstance(messages, str) else messages
        return api.chat.completions.create(model="tiny", messages=messages, temperature=0, extra_body=fields)

    return chat


def text(completion):
    return completion.choices[0].message.content


def call(name, arguments, id="a"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.0, "best_of": 1, "use_beam_search": False, "length_penalty": 1, "bad_words": []},
        {"skip_special_tokens": True, "add_generation_prompt": True, "priority": 3, "chat_template_kwargs": {"a": 1}},
        {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "top_n_sigma": -1, "grammar": "", "cache_prompt": True},
        {"max_tokens": -1, "top_k": -1, "seed": -1, "min_tokens": 0, "think_budget": -1},
        {"n_predict": -2, "top_k": 40.0, "logit_bias": [], "stop": [""], "tools": [], "tool_choice": "auto"},
        {"function_call": "auto", "reasoning_effort": "", "tool_choice": "", "tools": {}, "include_reasoning": False},
        {"guided_regex": "", "guided_choice": [], "rep_pen": 1, "guidance_scale": 1, "smoothing_factor": 0},
        {"messages": [{"role": "user", "content": ["Count to 10.", None, {"type": "text", "text": None}]}]},
        {"messages": [{"role": "user", "id": 7, "content": [{"type": "text", "text": "Count to 10.", "x": 1}]}]},
    ],
)
def test_a_field_that_changes_nothing_is_accepted(chat, fields):
    assert text(chat("Count to 10.", **fields)) == COUNT_TO_10


def test_no_limit_goes_past_the_default_length(chat):
    completion = chat("Hello", max_tokens=-1, min_tokens=1030, stop="z", logit_bias=[[ids("z")[0], 100]])
    assert (completion.choices[0].finish_reason, completion.usage.completion_tokens) == ("stop", 1031)


@pytest.mark.parametrize("fields", [{"min_tokens": 40}, {"ignore_eos": True}])
@pytest.mark.parametrize("bias", [{}, {"0": 100}])
def test_a_load_tester_gets_a_fixed_length(api, chat, fields, bias):
    fields = fields | {"max_tokens": 40, "logit_bias": bias}
    completion = api.completions.create(model="tiny", prompt="User: 1 + 1\n\nAssistant:", extra_body=fields)
    for reply in chat("What is 1 + 1?", **fields), completion:
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 40)


def test_a_reply_may_end_once_it_is_long_enough(chat):
    assert text(chat("Count to 10.", stop_token_ids=ids("3"))) == "1, 2, "
    assert text(chat("Count to 10.", stop=",", min_tokens=6)) == "1, 2, 3"
    assert text(chat("Count to 10.", logit_bias={"0": 100}, min_tokens=4)) == "1, 2"
    assert text(chat("Count to 10.", logit_bias={"0": 100}, min_tokens=4, regex="[0-9, ]+")) == "1, 2"


def test_a_repetition_penalty_counts_the_prompt_too(api):
    def first_letter(**fields):
        asked = {"model": "tiny", "prompt": "User: Count to 3.\n\nAssistant: 1, 2", "temperature": 0, "max_tokens": 1}
        return api.completions.create(**asked, extra_body=fields).choices[0].text

    assert first_letter() == first_letter(repeat_penalty=100, repeat_last_n=0) == ","
    assert first_letter(repetition_penalty=100) == first_letter(repeat_penalty=100, repeat_last_n=-1) != ","
    with pytest.raises(openai.BadRequestError, match="repeat_last_n"):
        first_letter(repeat_penalty=1.1, repeat_last_n=64)


def test_usage_can_come_with_every_chunk(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = api.chat.completions.create(model="tiny", messages=user("Hello"), stream=True, stream_options=options)
    usages = [chunk.usage for chunk in chunks]
    counts = [usage.completion_tokens for usage in usages]
    assert counts == sorted(counts) and counts[-1] == counts[-2] > 0
    assert len({usage.prompt_tokens for usage in usages}) == 1


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"}, False),
        ({"thinking": {"type": "enabled", "budget_tokens": 99}}, True),
        ({"reasoning": {"effort": "low"}}, True),
        ({"reasoning": {"effort": "high", "enabled": False}}, False),
    ],
)
def test_thinking_has_many_switches(chat, fields, thinks):
    message = chat("What is 478 + 365?", **fields).choices[0].message
    assert (message.content, hasattr(message, "reasoning_content")) == ("843", thinks)


@pytest.mark.parametrize("fields", [{"guided_choice": ["no"]}, {"structured_outputs": {"regex": "no"}}])
def test_constraints_have_other_names(chat, fields):
    assert text(chat("Hello", **fields)) == "no"


def test_a_chat_may_end_with_anyone(chat):
    for start, rest in ("1, 2, 3,", " 4, 5."), ("1, 2, 3, ", "4, 5."), ("", "1, 2, 3, 4, 5."):
        assert text(chat([*user("Count to 5."), {"role": "assistant", "content": start}])) == rest
    note = {"role": "system", "content": "Be brief."}
    for messages, prompt in ([note], "System: Be brief."), ([*user("Hi"), note], "User: Hi\n\nSystem: Be brief."):
        assert chat(messages, max_tokens=1).usage.prompt_tokens == len(f"{prompt}\n\nAssistant: <think></think>\n")


def test_a_continued_answer_is_saved_whole(chat, server):
    start = [*user("My name is Marika."), {"role": "assistant", "content": "Nice to "}]
    state = chat(start, save_state={}).choices[0].state
    with skein.Client(server) as client:
        assert client.state(state).tokens == len("User: My name is Marika.\n\nAssistant: Nice to meet you, Marika.\n\n")


def test_an_untidy_history_gives_the_reply_of_a_clean_one(chat):
    calls = [call("get_weather", "{}"), call("get_weather", '{"city":"Oslo"}', "b")]
    results = [
        {"role": "tool", "tool_call_id": "a", "content": "bad arguments"},
        {"role": "tool", "tool_call_id": "b", "content": '{"temperature":-3}'},
    ]
    clean = [*OSLO, {"role": "assistant", "tool_calls": calls}, *results]
    untidy = [
        {"role": "system", "content": ""},
        *OSLO,
        {"role": "assistant", "content": "<think>Hm.</think>", "tool_calls": [call("get_weather", '{"city": "Os')]},
        {"role": "assistant", "content": None, "tool_calls": [call("get_weather", {"city": "Oslo"}, "b")]},
        results[1] | {"tool_call_id": "lost", "content": [{"type": "text", "text": results[1]["content"]}]},
        results[0],
        {"role": "assistant", "content": ""},
    ]
    first, second = (chat(messages, tools=TOOLS, logprobs=True, max_tokens=4) for messages in (clean, untidy))
    assert (first.usage.prompt_tokens, first.choices[0]) == (second.usage.prompt_tokens, second.choices[0])


@pytest.mark.parametrize(
    "untidy", [{"tool_calls": {}}, {"tool_calls": [None]}, {"tool_calls": [{}]}, {"function_call": {"name": ""}}]
)
def test_what_is_no_call_is_not_shown_as_one(chat, untidy):
    def size(fields):
        messages = [*user("Hi"), {"role": "assistant", "content": "Hi"} | fields, *user("Count to 3.")]
        return chat(messages, max_tokens=1).usage.prompt_tokens

    assert size(untidy) == size({})


@pytest.mark.parametrize("result", [[{"temp": 3}], [1, 2]])
def test_a_tools_result_may_be_any_json(chat, result):
    def size(content):
        messages = [*OSLO, {"role": "assistant", "tool_calls": [call("get_weather", "{}")]}]
        return chat([*messages, {"role": "tool", "content": content}], max_tokens=1).usage.prompt_tokens

    assert size(result) == size(json.dumps(result, separators=(",", ":")))


def test_another_models_hosted_tools_are_left_out_of_a_history(api, server):
    hosted = [{"type": kind, "id": "a"} for kind in ("code_interpreter_call", "mcp_call", "local_shell_call_output")]
    count = api.responses.input_tokens.count
    assert count(model="tiny", input=[*hosted, *OSLO]) == count(model="tiny", input=OSLO)
    blocks = [{"type": "server_tool_use"}, {"type": "web_search_tool_result"}, {"type": "text", "text": "Cold."}]
    with anthropic.Anthropic(base_url=f"http://{server}", api_key="unused") as other:
        sizes = [
            other.messages.count_tokens(model="tiny", messages=[*OSLO, {"role": "assistant", "content": answer}, *OSLO])
            for answer in (blocks, "Cold.")
        ]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("names", "key"),
    [({"$ref": "#/$defs/Colour"}, "red"), ({"format": "uuid"}, "[-0-9a-fA-F]{36}"), ({"maxLength": 2}, ".{0,2}")],
)
def test_the_keys_of_a_map_are_held_to_their_schema(chat, names, key):
    schema = {"type": "object", "propertyNames": names, "additionalProperties": {"const": 1}, "minProperties": 1}
    schema |= {"maxProperties": 1, "$defs": {"Colour": {"type": "string", "enum": ["red"]}}}
    (written,) = json.loads(text(chat("Hello", json_schema=schema)))
    assert re.fullmatch(key, written)


def test_keywords_that_forbid_nothing_in_their_place_are_accepted(chat):
    field = {"type": "string", "const": "x", "uniqueItems": True, "contains": {}, "minContains": 0}
    schema = {"type": "object", "properties": {"a": field}, "required": ["a"], "dependentRequired": {"a": []}}
    schema |= {"additionalProperties": False, "unevaluatedProperties": False}
    assert json.loads(text(chat("Hello", json_schema=schema))) == {"a": "x"}


def test_a_tool_may_be_given_twice_or_be_very_deep(chat):
    assert chat(OSLO, tools=TOOLS * 2, max_tokens=1).usage.prompt_tokens == (
        chat(OSLO, tools=TOOLS, max_tokens=1).usage.prompt_tokens
    )
    deep = {"name": "note", "parameters": json.loads('{"items":' * 140 + "{}" + "}" * 140)}
    assert chat(OSLO, tools=[{"function": deep}], max_tokens=1).usage.completion_tokens == 1


def test_a_response_with_no_new_input_gets_a_new_answer_and_cannot_save_a_state(api):
    first = api.responses.create(model="tiny", input="Count to 3.", temperature=0)
    assert api.responses.create(model="tiny", input=[], previous_response_id=first.id, temperature=0).output_text
    with pytest.raises(openai.BadRequestError, match="save_state"):
        api.responses.create(model="tiny", input="Hi", extra_body={"save_state": {}})


def test_half_of_a_surrogate_pair_is_replaced(api):
    body = rb'{"messages": [{"role": "user", "content": "cut \ud83d"}], "max_tokens": 1}'
    headers = {"headers": {"Content-Type": "application/json"}}
    assert api.post("/chat/completions", content=body, cast_to=object, options=headers)["choices"]


def test_a_suffix_makes_the_model_fill_in_the_middle(api):
    asked = {"model": "tiny", "temperature": 0, "logprobs": 1}
    filled = api.completions.create(prompt="It was", suffix=" day.", **asked)
    spelt_out = api.completions.create(prompt="✿prefix✿✿suffix✿ day.✿middle✿It was", **asked)
    assert (filled.choices, filled.usage.prompt_tokens) == (spelt_out.choices, spelt_out.usage.prompt_tokens)


def test_a_call_in_another_shape_keeps_its_arguments(chat):
    written = 'So ```json\n[{"function": {"name": "get_weather", "parameters": "{\\"city\\": \\"Oslo\\"}"}}]\n```'
    message = chat(OSLO, tools=TOOLS, choices=[written], logit_bias={ids("S")[0]: 100}).choices[0].message
    assert [json.loads(made.function.arguments) for made in message.tool_calls] == [{"city": "Oslo"}]


@pytest.mark.parametrize("strict", [False, True])
def test_hundreds_of_kilobytes_of_tools_are_compiled(api, strict):
    def tool(number):
        fields = {f"field_{number}_{n}": {"type": "string", "description": "A field of a page"} for n in range(50)}
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        return {"type": "function", "name": f"tool_{number}", "parameters": schema, "strict": strict}

    # Counting tokens checks a request as serving it does, and spares the tiny model so long a prompt.
    asked = {"model": "tiny", "input": "Hi", "tools": [tool(n) for n in range(60)], "tool_choice": "required"}
    assert api.responses.input_tokens.count(**asked).input_tokens > 200_000


def test_only_a_strict_tool_is_refused_for_its_schema(chat):
    tags = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    deep = {"type": "object", "properties": {"a": json.loads('{"items":' * 40 + "{}" + "}" * 40)}}
    for schema, words in (tags, "uniqueItems"), (deep, "--max-schema-depth"):
        note = {"name": "note", "parameters": schema}
        tools = [{"function": WEATHER | {"parameters": CITY, "strict": True}}, {"function": note}]
        for choice in "auto", "required":
            chat(OSLO, tools=tools, tool_choice=choice, max_tokens=1)
        with pytest.raises(openai.BadRequestError, match=f"note.*{words}"):
            chat(OSLO, tools=[tools[0], {"function": note | {"strict": True}}])
