"""The live view, in a real browser."""

import json
import re
import shutil
import signal
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright
from support import DEPLOY, PATIENCE, SKEIN, Client, counting, until

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.set_default_timeout(1000 * PATIENCE)
        page.urls, page.faults = [], []
        page.on("request", lambda request: page.urls.append(request.url))
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("dialog", lambda dialog: (page.faults.append(dialog.message), dialog.dismiss()))
        yield page
        browser.close()
    assert not page.faults


def ask(page, message):
    page.get_by_label("Message").fill(message)
    page.get_by_label("Message").press("Enter")
    return page.locator(".assistant").last


def open_pool(processes, page, *options):
    """A coordinator with a worker inside it, once the page shows it as ready."""
    coordinator = processes.skein("serve", "--workers=1", *options)
    page.goto(f"http://{coordinator.address}/")
    expect(page.locator("#state")).to_have_text("ready")
    return coordinator


def fix_length(page, tokens):
    """Has each reply go on for exactly that many tokens."""

    def lengthen(route):
        route.continue_(post_data={**route.request.post_data_json, "max_tokens": tokens, "ignore_eos": True})

    page.route("**/v1/chat/completions", lengthen)


def test_it_takes_a_key_chats_and_sees_a_killed_worker_replaced(processes, page):
    coordinator = processes.skein("serve", "--stages=3", "--api-key=the-key", "--cluster-token=token")
    join = ["worker", f"--coordinator={coordinator.address}", "--cluster-token=token", "--memory=1GiB"]
    workers = {
        name: processes.skein(*join, f"--worker-name={name}")
        for name in ["brant", "greylag", "emperor", "snow", "bean"]
    }

    page.goto(f"http://{coordinator.address}/")
    for key, shown in [("a-guess", page.get_by_text("That key is wrong.")), ("the-key", page.locator(".pipeline"))]:
        expect(page.locator(".worker")).to_have_count(0)
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Open").click()
        expect(shown.first).to_be_visible()
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator(".pipeline .worker")).to_have_count(3)
    expect(page.locator("#spares .worker")).to_have_count(2)
    expect(page.locator(".pipeline .bottleneck")).to_have_count(0)
    ranges = [re.findall(r"\d+", heading) for heading in page.locator(".pipeline h3").all_inner_texts()]
    assert [layer for ends in ranges for layer in range(int(ends[0]), int(ends[-1]) + 1)] == list(range(6))

    for message, reply in [("My name is Marika.", "Marika"), ("What is my name?", "Your name is Marika.")]:
        expect(ask(page, message)).to_contain_text(reply)
        expect(page.get_by_role("button", name="Send")).to_be_visible()

    # It stands still first, so that the reply cannot end before the worker does.
    victim = page.locator(".pipeline .name").nth(1).inner_text()
    process, (question, answer) = workers[victim.split("-")[0]], counting(12)
    process.send_signal(signal.SIGSTOP)
    reply = ask(page, question)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    process.kill()
    expect(page.locator(".worker", has_text=victim)).to_have_count(0)
    expect(page.locator(".pipeline .worker")).to_have_count(3)
    expect(page.locator("#spares .worker")).to_have_count(1)
    expect(page.locator("#events")).to_contain_text(f"{victim} left")
    expect(page.locator("#events .warning").first).to_contain_text("a pipeline ended")
    expect(reply).to_have_text(answer)
    assert all(url.startswith(f"http://{coordinator.address}/") for url in page.urls)

    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.locator(".worker, .user").count() == 0 and page.evaluate("sessionStorage.length") == 0


def test_it_shows_the_models_and_who_leads_and_chats_with_the_model_that_is_chosen(processes, page):
    def change_models(*arguments):
        subprocess.run([SKEIN, "model", *arguments, f"--server={follower.address}"], check=True, timeout=PATIENCE)

    leader, follower = processes.coordinators("--slots=4")
    processes.skein("worker", f"--coordinator={leader.address},{follower.address}")
    page.set_viewport_size({"width": 375, "height": 720})
    page.goto(f"http://{follower.address}/")
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator(".coordinator")).to_have_text([f"{leader.address}leads", f"{follower.address}follows"])
    chosen, other = page.get_by_label("Model"), "a-second-model-" + "x" * 60
    expect(chosen).to_be_hidden()

    change_models("load", other, "tiny")
    expect(page.locator(".model .good")).to_have_text(["serving", "serving"])
    expect(page.locator(".pipeline h2")).to_contain_text([other])
    chosen.select_option(other)
    assert page.evaluate("document.documentElement.scrollWidth") == 375

    leader.kill()
    expect(page.locator(".coordinator")).to_have_text([f"{follower.address}leads"])
    with page.expect_request("**/v1/chat/completions") as sent:
        expect(ask(page, "What is 12 + 30?")).to_have_text("42")
    assert sent.value.post_data_json["model"] == other

    change_models("unload", other)
    expect(chosen).to_be_hidden()
    expect(ask(page, "Count to 3.")).to_have_text("1, 2, 3.")


def test_markup_in_a_prompt_a_reply_or_a_name_stays_text(processes, page):
    # A model that is given no name has its file's.
    model = processes.folder / "<img src=x onerror=alert(2)>.safetensors"
    model.symlink_to(DEPLOY.parent / "model/tiny/tiny.safetensors")
    coordinator = processes.skein("serve", "--max-prompt-tokens=200", "--model=tiny", f"--model={model}")
    processes.skein("worker", f"--coordinator={coordinator.address}", f"--worker-name={MARKUP}")
    page.goto(f"http://{coordinator.address}/")
    expect(page.locator(".pipeline .name")).to_contain_text([MARKUP, MARKUP])
    for place in [".model strong", ".pipeline h2", "option"]:
        expect(page.locator(place)).to_contain_text([model.stem])
    expect(page.locator("#events")).to_contain_text(MARKUP)

    # An error is shown, and its question is not sent again with the next.
    ask(page, MARKUP * 10)
    expect(page.locator("#turns .warning")).to_contain_text("--max-prompt-tokens")
    expect(page.locator(".user")).to_have_text(MARKUP * 10)

    reply = f"data: {json.dumps({'choices': [{'delta': {'content': MARKUP}}]})}\n\ndata: [DONE]\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=reply))
    with page.expect_request("**/v1/chat/completions") as sent:
        expect(ask(page, "Hello.")).to_have_text(MARKUP)
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": "Hello."}]
    assert page.locator("img, b").count() == 0


def test_thousands_of_tokens_come_with_no_long_task(processes, page):
    # A real stream reaches the page all at once, which is faster than any GPU sends it.
    coordinator = open_pool(processes, page, "--simulate=layer=0")
    stream = Client(f"http://{coordinator.address}").ask("Go on.", stream=True, max_tokens=4096, ignore_eos=True).read()
    events = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith(b"data: {")]
    text = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
    assert len(events) > 1000 and len(text) > 2000
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream))
    browser = page.context.browser
    browser.start_tracing(page=page, categories=["disabled-by-default-devtools.timeline"])
    reply = ask(page, "Go on.")
    until("the reply is drawn", lambda: reply.text_content() == text)
    events = json.loads(browser.stop_tracing())["traceEvents"]
    expect(page.locator(".notice")).to_contain_text("cut at the server's limit")

    # A task's time on the processor, unlike its time on the clock, does not depend on what else the machine runs.
    threads = {(event["pid"], event["tid"]) for event in events if event["args"].get("name") == "CrRendererMain"}
    tasks = [event for event in events if event["name"] == "RunTask" and (event["pid"], event["tid"]) in threads]
    microseconds = [task["tdur"] for task in tasks if "tdur" in task]
    assert len(microseconds) > 10 and max(microseconds) < 50_000


def test_the_chat_follows_its_end_unless_the_reader_scrolls_up(processes, page):
    open_pool(processes, page, "--simulate=layer=0.0005", "--max-prompt-tokens=200")
    fix_length(page, 60_000)
    turns = page.locator("#turns")
    ask(page, "Go on.")
    until("the chat follows the reply", lambda: turns.evaluate("turns => turns.scrollTop") > 200)
    height = turns.evaluate("turns => { turns.scrollTop = 50; return turns.scrollHeight }")
    until("more has come", lambda: turns.evaluate("turns => turns.scrollHeight") > height + 100)
    assert turns.evaluate("turns => turns.scrollTop") == 50

    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".notice")).to_have_text("Stopped.")
    ask(page, "This makes the prompt too long.")
    expect(page.locator("#turns .warning")).to_be_in_viewport()
    expect(page.locator(".user").last).to_be_in_viewport()


def test_a_message_that_is_stopped_or_fails_comes_back_to_the_input(processes, page):
    # With no worker, a request waits.
    coordinator = processes.skein("serve")
    page.goto(f"http://{coordinator.address}/")
    message = page.get_by_label("Message")
    message.fill("Count to 3.")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator("#figures")).to_contain_text("waiting1")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".user.unsent")).to_have_count(1)
    expect(message).to_have_value("Count to 3.")

    processes.skein("worker", f"--coordinator={coordinator.address}")
    expect(page.locator(".pipeline .good")).to_have_text("serving")
    coordinator.kill()
    expect(page.locator("#state")).to_have_text("no answer")
    assert page.locator(".good, .worker").count() == 0 and not re.search(r"\d", page.locator("#figures").inner_text())
    message.press("Enter")
    expect(page.locator("#turns .warning")).to_contain_text("The coordinator does not answer.")
    expect(message).to_have_value("Count to 3.")


@pytest.mark.parametrize("width", [1280, 375])
def test_the_input_and_a_selection_stay_while_the_pool_changes(processes, page, width):
    page.set_viewport_size({"width": width, "height": 720})
    coordinator = processes.skein("serve", "--stages=2")
    page.goto(f"http://{coordinator.address}/")
    expect(page.locator("#state")).to_have_text("not ready")
    message = page.get_by_label("Message")
    place = message.bounding_box()
    for _ in range(3):
        processes.skein("worker", f"--coordinator={coordinator.address}", "--simulate=layer=0.002")
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator(".worker")).to_have_count(3)
    assert message.bounding_box() == place
    assert page.evaluate("document.documentElement.scrollWidth") == width

    name = page.locator(".pipeline .name").first
    name.select_text()
    with Client(f"http://{coordinator.address}").ask("Go on.", stream=True, max_tokens=60_000, ignore_eos=True):
        expect(page.locator(".pipeline .bottleneck")).to_have_count(1)
    expect(page.locator(".pipeline .bottleneck")).to_have_count(0)
    assert page.evaluate("getSelection().toString()").strip() == name.inner_text()

    message.fill("One\nTwo\nThree")
    assert message.bounding_box()["height"] > 2 * place["height"]
