import pickle
import re
from datetime import timedelta

import pytest
import skein
from pool import WEATHER, serve, user


def test_forks_leave_their_parent_unchanged(client):
    parent = client.chat("My name is Marika.", save=True).state
    assert re.fullmatch("st-[0-9a-f]{24}", parent.id)
    child = client.chat_stream("I live in Oslo.", state=parent, save=True).reply().state
    assert client.chat("Where do I live?", state=child.id).text == "You live in Oslo."
    assert client.chat("Where do I live?", state=parent).text == "You have not told me."
    assert client.rank(user("What is my name?"), ["You have", "Your name"], state=child).best == "Your name"


def test_a_state_stands_for_its_text(client):
    state = client.create_state(" a truth", state=client.create_state("It is"))
    assert (state.tokens, state.model) == (len("It is a truth"), "tiny")
    assert (
        client.generate(state=state, max_tokens=8, seed=1).text
        == client.generate("It is a truth", max_tokens=8, seed=1).text
    )
    assert client.embed([" so"], state=state) == client.embed(["It is a truth so"])
    assert client.score(" so", state=state).logprobs == client.score(client.tokenize("It is a truth so")).logprobs[-3:]


def test_a_state_knows_its_tools(client):
    state = client.create_state(user("What is the weather in Oslo?"), tools=[WEATHER])
    assert "get_weather" not in client.render(user("Hi"), state=state, tools=[WEATHER])


def test_lists_expires_and_deletes(client):
    state = client.create_state("Geese", name="geese", ttl=timedelta(days=7))
    # The server rounds up to a whole second, so that a state never goes early.
    assert state.expires - state.created - timedelta(days=7) in (timedelta(0), timedelta(seconds=1))
    assert client.state("geese") == state and state in client.states()
    assert client.expire_state(state, None).expires is None
    assert client.expire_state(state, 1e15).expires.year == 9999
    client.delete_state(state)
    assert "geese" not in [each.id for each in client.states()]
    for call in client.state, client.delete_state, client.export_state:
        with pytest.raises(skein.Error, match="geese") as failure:
            call(state)
        assert failure.value.code == "NOT_FOUND"


def test_a_file_larger_than_any_message_moves_between_servers(client, connect):
    state = client.chat("My name is Marika.", save=True).state
    file = client.export_state(state)
    assert len(file) == state.bytes > 300_000
    with serve("--max-request-bytes", "300000") as address:
        other = connect(address)
        assert other.import_state(file, name="moved", ttl=60).expires
        assert other.chat("What is my name?", state="moved").text == "Your name is Marika."


@pytest.mark.parametrize(
    ("size", "words"), [(0, "neither a saved state"), (100, "neither a saved state"), (80 << 20, "larger than")]
)
def test_a_file_that_is_no_state_is_refused(client, size, words):
    with pytest.raises(skein.Error, match=words) as failure:
        client.import_state(bytes(size))
    assert failure.value.code == "INVALID_ARGUMENT"


def test_a_failed_save_is_loud_and_keeps_the_reply(connect):
    with serve("--state-quota-bytes", "1000") as address:
        client = connect(address)
        with pytest.raises(skein.Error, match="--state-quota-bytes") as full:
            client.create_state("Geese")
        assert (full.value.code, full.value.retryable) == ("RESOURCE_EXHAUSTED", False)

        for call in client.chat, lambda *given, **more: list(client.chat_stream(*given, **more)):
            with pytest.raises(skein.SaveError, match="--state-quota-bytes") as failure:
                call("What is 12 + 30?", save=True)
            # As it would come back from a process pool.
            assert pickle.loads(pickle.dumps(failure.value)).reply.text == "42"
