"""Several models in one pool, and what a team does with its states."""

import pytest
import skein
from pool import ids, user


@pytest.fixture
def member(connect, team):
    return connect(team, api_key="old")


@pytest.fixture
def admin(connect, team):
    return connect(team, api_key="admin")


def refusal(call):
    with pytest.raises(skein.Error) as failure:
        call()
    return failure.value.code


def test_every_call_goes_to_the_model_that_is_chosen(member):
    chat, tuned = member.models()
    assert (chat.name, tuned.name) == ("chat", "tuned") and chat.fingerprint != tuned.fingerprint
    assert [(model.name, model.fingerprint) for model in member.status().models] == [
        ("chat", chat.fingerprint),
        ("tuned", tuned.fingerprint),
    ]
    for client, choice, model in [
        (member, {}, chat),
        (member, {"model": "tuned"}, tuned),
        (member.with_model("tuned"), {}, tuned),
        (member.with_model("tuned"), {"model": "chat"}, chat),
    ]:
        results = [
            client.model(*choice.values()),
            client.chat("Hi", max_tokens=1, **choice),
            client.generate_stream("Hi", max_tokens=1, **choice).reply(),
            client.score("Hi", **choice),
            client.rank("Hi", ["!", "?"], **choice),
        ]
        assert {result.fingerprint for result in results} == {model.fingerprint}
        state = client.create_state("Hi", **choice)
        assert state.model == client.import_state(client.export_state(state), **choice).model == model.name
        assert member.generate(state=state, max_tokens=1).fingerprint == model.fingerprint

    lost = member.with_model("nobody")
    for call in lambda: lost.embed(["Hi"]), lambda: lost.tokenize("Hi"), lambda: lost.render(user("Hi")):
        assert refusal(call) == "NOT_FOUND"


def test_a_model_is_loaded_replaced_and_unloaded_and_a_state_outlives_its_weights(admin, member, tuned):
    assert refusal(lambda: member.load_model("moving", "tiny")) == "UNAUTHENTICATED"
    first = admin.load_model("moving", "tiny", slots=4, temperature=100, top_p=1)
    assert member.chat("What is 12 + 30?", model="moving", seed=1, max_tokens=8).text != "42"
    asked = {"model": "moving", "temperature": 0}
    kept = member.chat("My name is Marika.", save=True, **asked).state
    bare = member.chat("My name is Marika.", save=True, forget_tokens=True, **asked).state
    assert (kept.has_tokens, bare.has_tokens) == (True, False)

    assert refusal(lambda: admin.load_model("moving", tuned.with_stem("missing"))) == "FAILED_PRECONDITION"
    assert member.model("moving") == first
    second = admin.load_model("moving", tuned, slots=4)
    reply = member.chat("What is my name?", state=kept, **asked)
    assert reply.text == "Your name is Marika." and reply.fingerprint == second.fingerprint != first.fingerprint
    assert refusal(lambda: member.chat("What is my name?", state=bare, **asked)) == "FAILED_PRECONDITION"

    admin.unload_model("moving")
    assert [model.name for model in member.models()] == ["chat", "tuned"]
    assert refusal(lambda: admin.unload_model("moving")) == "NOT_FOUND"


def test_only_an_export_with_tokens_fits_other_weights(member):
    state = member.chat("My name is Marika.", save=True).state
    assert refusal(lambda: member.import_state(member.export_state(state), model="tuned")) == "FAILED_PRECONDITION"
    moved = member.import_state(member.export_state(state, with_tokens=True), model="tuned", metadata={"from": "chat"})
    assert (moved.model, moved.metadata) == ("tuned", {"from": "chat"})
    assert member.chat("What is my name?", state=moved, temperature=0).text == "Your name is Marika."


def test_a_name_moves_with_its_chat_and_is_listed_by_prefix(member):
    member.chat("My name is Marika.", save="thread-1", replace=True)
    member.create_state("Geese", name="threads", replace=True)
    moving = {"state": "thread-1", "save": "thread-1"}
    state = member.chat("I live in Oslo.", **moving, replace=True, metadata={"title": "Oslo"}).state
    assert (state.id, state.parent, state.metadata) == ("thread-1", "thread-1", {"title": "Oslo"})
    assert member.states(prefix="thread-") == [state]
    assert member.chat("Where do I live?", state="thread-1").text == "You live in Oslo."


def test_an_owner_has_several_keys_and_the_admin_sees_all_owners(connect, team, admin, member):
    other = connect(team, api_key="other")
    ours, theirs = member.create_state("Geese"), other.create_state("Ducks")
    assert connect(team, api_key="new").state(ours) == ours
    assert refusal(lambda: other.state(ours, owner="research")) == "PERMISSION_DENIED"
    [sales] = [owner for owner in admin.owners() if owner.name == "sales"]
    assert sales.states == 1 and sales.bytes >= theirs.bytes
    assert admin.states(owner="sales") == [admin.state(theirs, owner="sales")] == [theirs]
    admin.delete_state(theirs, owner="sales")
    assert refusal(lambda: other.state(theirs)) == "NOT_FOUND"


def test_only_the_admin_publishes_a_state_to_every_key(admin, member):
    assert refusal(lambda: member.create_state("Geese", name="house", publish=True)) == "PERMISSION_DENIED"
    admin.chat("My name is Marika.", save="house", publish=True)
    assert member.state("house").published
    assert member.chat("What is my name?", state="house").text == "Your name is Marika."
    admin.delete_state("house")


def test_a_rollout_has_every_sampled_token_with_its_logprob(member):
    asked = {"stop": ", 4", "temperature": 0, "return_token_ids": True}
    reply = member.chat("Count to 10.", **asked)
    assert reply.prompt_token_ids == ids(member.render(user("Count to 10.")))
    sampled = [sample.id for sample in reply.samples]
    assert (reply.text, sampled) == ("1, 2, 3", ids("1, 2, 3, 4"))
    scored = member.score(reply.prompt_token_ids + sampled).logprobs[-len(sampled) :]
    assert [sample.logprob for sample in reply.samples] == pytest.approx(scored, abs=1e-4)
    assert [
        sample for piece in member.chat_stream("Count to 10.", **asked) for sample in piece.samples
    ] == reply.samples

    choice = member.generate("It was", regex="[ab]c", return_token_ids=True)
    assert [sample.forced for sample in choice.samples[:2]] == [False, True]
    assert member.chat("Count to 3.").samples == []


def test_options_that_make_no_request_are_named(member):
    for call, words in [
        (lambda: member.chat("Hi", metadata={"a": "b"}), "metadata .* needs save"),
        (lambda: member.chat("Hi", save=True, replace=True), "replace needs a name"),
        (lambda: member.create_state("Hi", publish=True), "publish needs a name"),
        (lambda: member.create_state("Hi", metadata={"turns": 3}), "are strings"),
        (lambda: member.import_state(b"", tll=5), "unknown option 'tll'"),
        (lambda: member.load_model("other", "tiny", seed=1), "unknown option 'seed'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call()
