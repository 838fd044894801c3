// A conversation through the OpenAI-compatible API, like any other client's.

import { byId, call, element } from "./common.js";

let messages = [];
/** Cancels the reply that is being written. */
let running = null;

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = byId("message").value.trim();
  if (running) running.abort();
  else if (content) ask(content);
});

byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("ask").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  byId("turns").replaceChildren();
});

async function ask(content) {
  const [conversation, question, reply] = [messages, { role: "user", content }, element("p", "assistant")];
  byId("turns").append(element("p", "user", content), reply);
  byId("message").value = "";
  byId("send").textContent = "Stop";
  running = new AbortController();
  try {
    for await (const text of answer([...conversation, question], running.signal)) {
      reply.append(text);
      byId("turns").scrollTop = byId("turns").scrollHeight;
    }
  } catch (error) {
    if (!running.signal.aborted) reply.after(element("p", "warning", error.message));
  }
  // A question that got no answer is left out of the conversation, so that asking it again is safe.
  if (reply.textContent) conversation.push(question, { role: "assistant", content: reply.textContent });
  else reply.remove();
  byId("send").textContent = "Send";
  running = null;
}

/** Yields the reply's text, piece by piece, from a stream of server-sent events. */
async function* answer(messages, signal) {
  const body = JSON.stringify({ model: byId("model").textContent, messages, stream: true });
  const headers = { "content-type": "application/json" };
  const response = await call("v1/chat/completions", { method: "POST", headers, body, signal });
  if (!response.ok) {
    const refusal = await response.json().catch(() => null);
    throw new Error(refusal?.error?.message ?? `The server answered ${response.status}.`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The reply was cut off.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const piece = JSON.parse(data);
      if (piece.error) throw new Error(piece.error.message);
      yield piece.choices[0]?.delta.content ?? "";
    }
  }
}
