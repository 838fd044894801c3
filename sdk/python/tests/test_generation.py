import asyncio
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import skein
from pool import COUNT_TO_10, WEATHER, ids, serve, user, wait_until

ENDLESS = {"max_tokens": 60_000, "ignore_end_of_text": True}


def test_chats_in_each_think_mode(client):
    plain = client.chat("What is 478 + 365?")
    assert (plain.text, plain.reasoning, plain.finish_reason, plain.state) == ("843", "", "stop", None)
    assert plain.usage.completion_tokens == len(plain.tokens)
    thought = client.chat("What is 478 + 365?", think=True)
    assert (thought.text, thought.reasoning) == ("843", "8+5=13, 7+6+1=14, 4+3+1=8")
    cut = client.chat("What is 478 + 365?", think_budget=7, max_tokens=30)
    assert cut.text and 0 < len(cut.reasoning) <= 7


def test_renders_what_the_model_reads(client):
    messages = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    assert client.render(messages) == "System: Be brief.\n\nUser: Hi\n\nAssistant: <think></think>\n"
    assert client.render(user("Hi"), think="high") == "User: Hi\n\nAssistant: <think"
    assert "get_weather" in client.render(user("Hi"), tools=[WEATHER])
    assert "get_weather" not in client.render(user("Hi"), tools=[WEATHER], tool_choice="none")


def test_continues_text_and_ids(client):
    prompt = "User: Count to 10.\n\nAssistant: 1, 2,"
    assert client.tokenize(prompt) == ids(prompt)
    cut = client.generate(ids(prompt), max_tokens=5)
    assert (cut.text, cut.tokens, cut.finish_reason) == (" 3, 4", ids(" 3, 4"), "length")
    assert client.generate(prompt, stop=", 5").text == " 3, 4"
    assert client.generate_stream(prompt, stop=["9", ", 4"]).reply().text == " 3"


def test_a_stream_adds_up_to_the_reply(client):
    question, options = "Repeat: 世界 🚀 über", {"think": True, "top_logprobs": 2}
    stream = client.chat_stream(question, **options)
    assert "".join(piece.text for piece in stream) == "世界 🚀 über"
    whole = client.chat(question, **options)
    assert replace(stream.reply(), usage=whole.usage) == whole
    assert b"".join(token.piece for token in whole.logprobs) == whole.text.encode()
    assert all(len(token.top) == 2 and token.top[0].id == token.id for token in whole.logprobs)


def test_draws_several_replies_that_a_seed_repeats(client):
    options = {"n": 3, "seed": 0, "temperature": 2, "top_p": 1, "max_tokens": 12}
    whole, stream = client.generate("It was ", **options), client.generate_stream("It was ", **options)
    pieces = list(stream)
    texts = ["".join(piece.text for piece in pieces if piece.index == index) for index in range(3)]
    assert len(set(texts)) == 3
    for reply in whole, stream.reply():
        assert [(each.index, each.text) for each in (reply, *reply.others)] == list(enumerate(texts))


def test_biases_and_constrains(client):
    assert client.generate("It was", logit_bias={ids("z")[0]: 100}, max_tokens=3).text == "zzz"
    assert client.chat("What is 12 + 30?", choices=["41", "42"]).text == "42"
    assert re.fullmatch("[a-c]{3}", client.chat("Hello", regex="[a-c]{3}").text)
    assert json.loads(client.chat("Hello", schema={"enum": [["é"]]}).text) == ["é"]


def test_calls_a_tool_and_reads_its_result(client):
    messages = user("What is the weather in Oslo?")
    reply = client.chat_stream(messages, tools=[WEATHER]).reply()
    [call] = reply.tool_calls
    assert (call.name, call.arguments, reply.finish_reason) == ("get_weather", {"city": "Oslo"}, "tool_calls")
    messages += [reply.message, {"role": "tool", "content": '{"temperature":-3}'}]
    assert client.chat(messages, tools=[WEATHER]).text == "It is -3 degrees in Oslo."
    assert client.chat("Hello", tools=[WEATHER, {"name": "wave"}], tool_name="wave").tool_calls[0].name == "wave"


def test_a_ranking_equals_the_scores(client):
    score = client.score("It is a truth", top_logprobs=1)
    assert score.tokens == [0, *ids("It is a truth")]
    assert [token.logprob for token in score.ranked] == score.logprobs
    ranking = client.rank(score.tokens[:-6], [" xqzzk", " truth"])
    assert ranking.best == " truth"
    assert ranking.logprobs[" truth"] == pytest.approx(sum(score.logprobs[-6:]), abs=1e-4)


def test_embeds(client):
    model, (text, tokens, other) = client.model(), client.embed(["geese", ids("geese"), "ducks"], normalize=True)
    assert (model.name, model.layers, model.width) == ("tiny", 6, len(text))
    assert text == tokens != other
    assert math.hypot(*text) == pytest.approx(1)
    assert client.embed(["geese"]) == client.embed(["geese"], layer=5) != client.embed(["geese"], layer=0)


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_an_abandoned_stream_frees_its_slot(client, ending):
    stream = client.with_timeout(None).generate_stream("It was", **ENDLESS)
    next(stream)
    wait_until(lambda: client.status().running == 1)
    if ending == "close":
        stream.close()
        assert list(stream) == []
        with pytest.raises(skein.Error, match="closed before its end"):
            stream.reply()
    else:
        del stream
    wait_until(lambda: client.status().running == 0)


@pytest.mark.parametrize("timeout", [0, 0.2])
def test_a_deadline_ends_calls_and_streams(client, timeout):
    hasty = client.with_timeout(timeout)
    for call in lambda: hasty.generate("It was", **ENDLESS), hasty.generate_stream("It was", **ENDLESS).reply:
        with pytest.raises(skein.Error) as failure:
            call()
        assert (failure.value.code, failure.value.retryable) == ("DEADLINE_EXCEEDED", False)
    wait_until(lambda: client.with_timeout(math.inf).status().running == 0)


def test_the_server_names_what_is_wrong(client):
    for call, code, words in [
        (lambda: client.chat("Hi", max_tokens=10**6), "INVALID_ARGUMENT", "--max-output-tokens"),
        (lambda: list(client.chat_stream("Hi", temperature=-1)), "INVALID_ARGUMENT", "temperature"),
        (lambda: client.generate([260]), "INVALID_ARGUMENT", "260"),
        (lambda: client.generate("x" * (5 << 20)), "OUT_OF_RANGE", "--max-request-bytes"),
        (lambda: client.chat("Hi", state="nobody"), "NOT_FOUND", "nobody"),
        (lambda: client.chat("Hi", save="../up"), "INVALID_ARGUMENT", "name"),
    ]:
        with pytest.raises(skein.Error, match=words) as failure:
            call()
        assert (failure.value.code, failure.value.retryable) == (code, False)


def test_a_slip_is_refused_rather_than_misread(client):
    for call, words in [
        (lambda: client.chat("Hi", temprature=0), "temprature"),
        (lambda: client.generate("Hi", think=True), "think"),
        (lambda: client.chat([{"role": "robot", "content": "Hi"}]), "robot"),
        (lambda: client.chat([{"role": "user", "text": "Hi"}]), "'text'"),
        (lambda: client.chat(["Hi"]), "a chat is text, or a list"),
        (lambda: client.chat("Hi", tools=[{"type": "function", "function": WEATHER}]), "'type'"),
        (lambda: client.chat("Hi", regex="a", choices=["b"]), "rule each other out"),
        (lambda: client.chat("Hi", choices="yes"), "not one string"),
        (lambda: client.chat("Hi", schema="{}"), "is a dict"),
        (lambda: client.chat("Hi", ttl=5), "needs save"),
        (lambda: client.generate(b"Hi"), "decode"),
        (lambda: client.embed("geese"), "not one string"),
        (lambda: client.create_state("Hi", tools=[WEATHER]), "list of messages"),
        (lambda: client.import_state("persona.pth"), "bytes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call()


def test_threads_share_a_client(server):
    with skein.Client(server) as client, ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda number: client.chat(f"What is {number} + 30?").text, range(10, 18))
        assert list(replies) == [str(number) for number in range(40, 48)]


def test_the_blocking_client_works_inside_an_event_loop(server):
    async def cell():
        with skein.Client(server) as client, client.chat_stream("Count to 10.") as stream:
            return stream.reply().text

    assert asyncio.run(cell()) == COUNT_TO_10


def test_cancelling_a_task_frees_its_slot_in_any_event_loop(server):
    client = skein.AsyncClient(server)

    async def cancel():
        task = asyncio.create_task(client.generate("It was", **ENDLESS))
        while (await client.status()).running == 0:
            assert not task.done()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    wait_until(lambda: asyncio.run(client.status()).running == 0)


def test_a_stream_whose_read_was_cancelled_does_not_pass_for_whole(server):
    async def read():
        async with skein.AsyncClient(server) as client, client.generate_stream("It was", **ENDLESS) as stream:
            await anext(stream)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(stream.reply(), 0.01)
            with pytest.raises(skein.Error, match="cancelled"):
                await anext(stream)

    asyncio.run(read())


def test_both_clients_have_the_same_methods():
    blocking, suspending = (
        {name for name in dir(kind) if name[0] != "_"} for kind in (skein.Client, skein.AsyncClient)
    )
    assert blocking == suspending


def test_a_model_that_is_not_built_in_is_told_how_much_to_think():
    model = ["--model", "random:0.1b,layers=1"]
    with serve(*model, workers=0) as address, skein.Client(address) as client:
        assert client.render(user("Hi"), think="high") == "User: Hi (think a lot)\n\nAssistant: <think"
