// A conversation through the OpenAI-compatible API, like any other client's.

import { byId, call, element } from "./common.js";

/** A reply goes on in a new block after this many characters, so that the browser lays out only its end. */
const BLOCK_LENGTH = 1000;
/** The most characters that one frame adds. At 60 frames a second, that is far ahead of any one stream. */
const FRAME_LENGTH = 500;
/** A burst of events is handled for this long before the browser gets a turn. */
const WORK_MS = 10;

const turns = byId("turns");
const input = byId("message");

let messages = [];
/** Cancels the reply that is being written. */
let running = null;
/** Whether the end of the chat is kept in sight. Scrolling up stops that, until the reader is back at the end. */
let isFollowing = true;
let lastScrollTop = 0;

/** An error whose message is written for the user, as the browser's own are not. */
class ChatError extends Error {}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = input.value.trim();
  if (running) running.abort();
  else if (content) ask(content);
});

// The first click of a double click has already turned Send into Stop, or Stop into Send.
byId("send").addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault();
});

input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("ask").requestSubmit();
});

input.addEventListener("input", fitInput);
byId("clear").addEventListener("click", clearChat);
byId("forget").addEventListener("click", clearChat);
turns.addEventListener("scroll", noteScrolling);
new ResizeObserver(follow).observe(turns);

async function ask(content) {
  const conversation = messages;
  const question = { role: "user", content };
  const bubble = element("p", "user", content);
  const reply = new Reply();
  turns.append(bubble, reply.node);
  setInput("");
  showEnd();

  const { failure, notice } = await receive([...conversation, question], reply);
  // The chat may have been cleared meanwhile.
  if (conversation !== messages) return;
  if (!reply.text) reply.node.remove();
  if (reply.text && !failure) {
    conversation.push(question, { role: "assistant", content: reply.text });
    if (notice) turns.append(element("p", "notice", notice));
    follow();
    return;
  }
  // A question that got no answer is left out of the conversation, so that asking it again is safe.
  bubble.classList.add("unsent");
  reply.node.classList.add("unsent");
  const why = failure ?? notice ?? "The model gave no answer.";
  turns.append(element("p", failure ? "notice warning" : "notice", `${why} This message is not part of the chat.`));
  if (!input.value) setInput(content);
  showEnd();
}

/** Streams the answer into `reply`. Gives a `failure` or a `notice` if it did not simply end. */
async function receive(messages, reply) {
  running = new AbortController();
  byId("send").textContent = "Stop";
  turns.ariaBusy = "true";
  try {
    let finishReason = null;
    for await (const choice of choices(messages, running.signal)) {
      reply.add(choice.delta.content ?? "");
      finishReason = choice.finish_reason ?? finishReason;
    }
    return finishReason === "length" ? { notice: "The reply was cut at the server's limit on its length." } : {};
  } catch (error) {
    if (running.signal.aborted) return { notice: "Stopped." };
    if (error instanceof ChatError) return { failure: error.message };
    return { failure: reply.text ? "The connection to the coordinator was lost." : "The coordinator does not answer." };
  } finally {
    running = null;
    byId("send").textContent = "Send";
    turns.ariaBusy = "false";
  }
}

/** Yields the first choice of each server-sent event. */
async function* choices(messages, signal) {
  const body = JSON.stringify({ model: byId("chosen").value, messages, stream: true });
  const headers = { "content-type": "application/json" };
  const response = await call("v1/chat/completions", { method: "POST", headers, body, signal });
  if (!response.ok) {
    const refusal = await response.json().catch(() => null);
    throw serverError(refusal?.error?.message ?? `it answered with the status ${response.status}`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let lastPause = performance.now();
  for (;;) {
    const { done, value } = await reader.read();
    if (done) throw new ChatError("The connection ended before the reply did.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw serverError(event.error.message);
      if (event.choices[0]) yield event.choices[0];
      // Timers are slowed down in a hidden tab, where nobody waits for the page either.
      if (performance.now() - lastPause > WORK_MS && !document.hidden) {
        await new Promise((resolve) => setTimeout(resolve));
        signal.throwIfAborted();
        lastPause = performance.now();
      }
    }
  }
}

const serverError = (message) => new ChatError(`The server could not answer: ${message.replace(/\.$/, "")}.`);

/** A reply's text, which is drawn once a frame however fast it comes. */
class Reply {
  node = element("p", "assistant");
  text = "";
  #drawn = 0;
  /** The text of the last block. */
  #end = null;

  add(text) {
    if (text && this.#drawn === this.text.length) requestAnimationFrame(() => this.#draw());
    this.text += text;
  }

  #draw() {
    if (!this.node.isConnected) return;
    noteScrolling();
    if (!this.#end) this.#beginBlock(new Text());
    else if (this.#end.length > BLOCK_LENGTH) this.#splitBlock();
    const piece = this.text.slice(this.#drawn, this.#drawn + FRAME_LENGTH);
    this.#end.appendData(piece);
    this.#drawn += piece.length;
    if (this.#drawn < this.text.length) requestAnimationFrame(() => this.#draw());
    follow();
  }

  /** Splits where a line ends anyway, so that the seam does not show. */
  #splitBlock() {
    const start = this.#end.data.lastIndexOf("\n") + 1 || lastLineStart(this.#end);
    if (start > 0) this.#beginBlock(this.#end.splitText(start));
  }

  #beginBlock(text) {
    this.#end = text;
    this.node.append(element("span", "", text));
  }
}

/** Where the browser has last wrapped a text. */
function lastLineStart(text) {
  const range = new Range();
  const top = (index) => {
    range.setStart(text, index);
    range.setEnd(text, index + 1);
    return range.getBoundingClientRect().top;
  };
  const last = top(text.length - 1);
  let start = text.length - 1;
  // Letters of different fonts on one line differ by a pixel or two.
  while (start > 0 && top(start - 1) > last - 8) start -= 1;
  return start;
}

function clearChat() {
  running?.abort();
  messages = [];
  turns.replaceChildren();
}

function setInput(text) {
  input.value = text;
  fitInput();
}

/** The style sheet sets the greatest height. */
function fitInput() {
  input.style.height = "auto";
  const borders = input.offsetHeight - input.clientHeight;
  input.style.height = `${input.scrollHeight + borders}px`;
}

function noteScrolling() {
  if (turns.scrollHeight - turns.scrollTop - turns.clientHeight < 4) isFollowing = true;
  else if (turns.scrollTop < lastScrollTop) isFollowing = false;
  lastScrollTop = turns.scrollTop;
}

function follow() {
  if (isFollowing) showEnd();
}

function showEnd() {
  isFollowing = true;
  turns.scrollTop = turns.scrollHeight;
  lastScrollTop = turns.scrollTop;
}
