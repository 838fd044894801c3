"""Pages of other origins, in a real browser."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from test_view import page  # noqa: F401

# A key and a header of the client's own make the browser ask first.
CALL = """async ([url, key, body]) => {
    const headers = { "content-type": "application/json", authorization: `Bearer ${key}`, "x-client": "a page" };
    try {
        const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) });
        return { status: response.status, id: response.headers.get("x-request-id"), text: await response.text() };
    } catch (error) {
        return { refusal: error.name };
    }
}"""


@contextmanager
def site(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_only_a_page_of_an_allowed_origin_can_call(processes, page, tmp_path):  # noqa: F811
    question = {"messages": [{"role": "user", "content": "Count to 3."}]}
    calls = {"chat/completions": question, "messages": question, "responses": {"input": "Count to 3.", "stream": True}}
    with site(tmp_path) as allowed, site(tmp_path) as other:
        server = processes.skein("serve", "--workers=1", "--api-key=the-key", f"--cors-origin={allowed}")
        for route, body in calls.items():
            url = f"http://{server.address}/v1/{route}"
            page.goto(allowed)
            reply = page.evaluate(CALL, [url, "the-key", body])
            assert reply["status"] == 200 and reply["id"] and "1, 2, 3." in reply["text"]
            assert page.evaluate(CALL, [url, "a-guess", body])["status"] == 401
            page.goto(other)
            assert page.evaluate(CALL, [url, "the-key", body]) == {"refusal": "TypeError"}
