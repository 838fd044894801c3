"""Several models, stored states and rollouts, through the `openai` and `anthropic` packages."""

import json
import shutil

import anthropic
import openai
import openai_contract
import pytest
import skein
from pool import PATIENCE, ROOT, ids, serve, user

HELLO = {"messages": user("Hello"), "max_tokens": 2}
# The most states in one page of a list.
PAGE = 1000


@pytest.fixture
def api(team):
    with openai_contract.connect(f"http://{team}", "old") as api:
        yield api


@pytest.fixture
def claude(team):
    with anthropic.Anthropic(base_url=f"http://{team}", api_key="old", max_retries=0, timeout=PATIENCE) as claude:
        yield claude


@pytest.fixture
def sdk(team):
    with skein.Client(team, api_key="old", timeout=PATIENCE) as client:
        yield client


def save(api, message, state=None, **options):
    extra = {"state": state, "save_state": options}
    return api.chat.completions.create(model="chat", messages=user(message), extra_body=extra).choices[0].state


@pytest.mark.parametrize("name", ["chat", "tuned"])
def test_each_reply_names_its_model_and_its_weights(api, sdk, name):
    completion = api.completions.create(model=name, prompt="It was", max_tokens=1, temperature=0, logprobs=0)
    chunks = api.chat.completions.create(model=name, **HELLO, stream=True, stream_options={"include_usage": True})
    for reply in completion, api.chat.completions.create(model=name, **HELLO), *chunks:
        assert (reply.model, reply.system_fingerprint) == (name, sdk.model(name).fingerprint)
    [sample] = sdk.generate("It was", model=name, max_tokens=1, temperature=0, return_token_ids=True).samples
    assert completion.choices[0].logprobs.token_logprobs == pytest.approx([sample.logprob])


def test_every_route_takes_a_model_and_lists_them_all_for_a_wrong_one(api, claude, sdk):
    for ask in [
        lambda model: claude.messages.create(model=model, **HELLO),
        lambda model: api.responses.create(model=model, input="Hello", max_output_tokens=16),
        lambda model: api.embeddings.create(model=model, input="Hello"),
    ]:
        reply = ask("tuned")
        assert (reply.model, reply.system_fingerprint) == ("tuned", sdk.model("tuned").fingerprint)
        with pytest.raises((openai.NotFoundError, anthropic.NotFoundError), match='"chat", "tuned"'):
            ask("tiny")


def test_a_save_takes_options_and_the_routes_list_get_and_delete_it(api):
    save(api, "My name is Marika.", name="web-1")
    save(api, "I live in Oslo.", state="web-1", name="web-1", replace=True, metadata={"title": "Oslo"})
    save(api, "Hello", name="web-2", forget_tokens=True, ttl_seconds=600)
    page = api.get("/states?prefix=web-", cast_to=object)
    first, second = page["data"]
    assert not page["has_more"] and first == api.get("/states/web-1", cast_to=object)
    assert (
        first.items() >= {"model": "chat", "parent": "web-1", "metadata": {"title": "Oslo"}, "has_tokens": True}.items()
    )
    assert second["expires"] and (second["parent"], second["has_tokens"]) == (None, False)
    assert api.get("/states?prefix=web-&after=web-1", cast_to=object)["data"] == [second]

    with pytest.raises(openai.NotFoundError):
        api.with_options(api_key="other").get("/states/web-1", cast_to=object)
    with pytest.raises(openai.PermissionDeniedError):
        api.with_options(api_key="other").get("/states?owner=research", cast_to=object)
    assert api.delete("/states/web-1", cast_to=object)["deleted"]
    assert api.with_options(api_key="admin").delete("/states/web-2?owner=research", cast_to=object)["deleted"]
    assert api.get("/states?prefix=web-", cast_to=object)["data"] == []


def test_a_published_persona_is_a_model_for_every_key(api, claude):
    admin = api.with_options(api_key="admin")
    with pytest.raises(openai.PermissionDeniedError):
        save(api, "My name is Marika.", name="a-persona", publish=True)
    save(admin, "My name is Marika.", name="a-persona", publish=True)
    for client in api, claude:
        assert [model.id for model in client.models.list()][:3] == ["chat", "tuned", "a-persona"]
    [block] = claude.messages.create(model="a-persona", messages=user("What is my name?"), max_tokens=40).content
    assert block.text == "Your name is Marika."
    admin.delete("/states/a-persona", cast_to=object)


def test_a_long_list_of_models_says_that_it_has_more(tmp_path):
    # Saving this many states would take long, so they are copies of the fixture's record.
    shutil.copytree(ROOT / "tests/fixtures/states/store", tmp_path, dirs_exist_ok=True)
    records, names = tmp_path / "states-v1/anyone/records", [f"p{number:04}" for number in range(PAGE)]
    record = json.loads((records / "marika.json").read_text())
    for name in names:
        (records / f"{name}.json").write_text(json.dumps(record | {"name": name}))
    with (
        serve("--state-store", tmp_path) as address,
        openai_contract.connect(f"http://{address}") as api,
        anthropic.Anthropic(base_url=f"http://{address}", api_key="-", max_retries=0, timeout=PATIENCE) as claude,
    ):
        first = api.models.list()
        rest = api.models.list(extra_query={"after": first.last_id})
        assert first.has_more and [model.id for model in first.data + rest.data] == ["tiny", "marika", *names]
        assert [model.id for model in claude.models.list()] == ["tiny", "marika", *names]


@pytest.mark.parametrize("stream", [False, True])
def test_token_ids_come_where_vllm_has_them(api, sdk, stream):
    asked = {
        "model": "chat",
        "temperature": 0,
        "stop": ", 3",
        "stream": stream,
        "extra_body": {"return_token_ids": True},
    }
    prompt = sdk.render(user("Count to 5."))
    samples = sdk.generate(prompt, temperature=0, stop=", 3", return_token_ids=True).samples
    chat = api.chat.completions.create(messages=user("Count to 5."), **asked)
    text = api.completions.create(prompt=prompt, **asked)
    chats, texts = (list(chat), list(text)) if stream else ([chat], [text])
    assert chats[0].prompt_token_ids == texts[0].choices[0].prompt_token_ids == ids(prompt)
    for parts in chats, texts:
        choices = [part.choices[0] for part in parts]
        assert [token for choice in choices for token in choice.token_ids] == ids("1, 2, 3")
        logprobs = [logprob for choice in choices for logprob in choice.token_logprobs]
        assert logprobs == pytest.approx([sample.logprob for sample in samples])
        assert [forced for choice in choices for forced in choice.token_forced] == [False] * len(samples)
