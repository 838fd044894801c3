"""The live view, in a real browser."""

import json
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright
from support import PATIENCE, counting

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
    expect(page.locator(".pipeline .bottleneck")).to_have_count(1)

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

    coordinator.kill()
    expect(page.locator("#state")).to_have_text("the coordinator does not answer")


def test_markup_in_a_prompt_a_reply_or_a_name_stays_text(processes, page):
    coordinator = processes.skein("serve", "--max-prompt-tokens=200")
    processes.skein("worker", f"--coordinator={coordinator.address}", f"--worker-name={MARKUP}")
    page.goto(f"http://{coordinator.address}/")
    expect(page.locator(".pipeline .name")).to_contain_text(MARKUP)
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
