// Draws the pool, from the coordinator's status, once a second.

import { byId, call, element } from "./common.js";

const INTERVAL_MS = 1000;
const TIMEOUT_MS = 5000;

/** The last count of generated tokens, and when it was read. */
let previous = null;

async function refresh() {
  try {
    const response = await call("view/status", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.status === 401) return askForKey();
    if (!response.ok) throw new Error(response.statusText);
    draw(await response.json());
  } catch {
    setState("the coordinator does not answer", "bad");
  }
  setTimeout(refresh, INTERVAL_MS);
}

function askForKey() {
  setState("locked", "");
  byId("refusal").textContent = sessionStorage.getItem("key") ? "That key is wrong." : "";
  byId("figures").replaceChildren();
  document.querySelector("main").hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("login").reset();
  byId("login").hidden = true;
  refresh();
});

function draw(status) {
  const workers = new Map(status.workers.map((worker) => [worker.id, worker]));
  const placed = new Set(status.pipelines.flatMap((pipeline) => pipeline.stages.map((stage) => stage.worker)));
  const spares = status.workers.filter((worker) => !placed.has(worker.id));

  document.querySelector("main").hidden = false;
  byId("model").textContent = status.model;
  const progress = status.slots > 0 ? ` (${percent(status.loaded)})` : "";
  setState(status.ready ? "ready" : `not ready: ${status.detail}${progress}`, status.ready ? "good" : "bad");
  update("figures", [
    figure("tokens a second", tokenRate(status.totals.generated_tokens).toLocaleString()),
    figure("slots in use", `${status.running} / ${status.slots}`),
    figure("waiting", status.waiting),
    figure("failovers", status.totals.failovers),
  ]);
  update("pipelines", status.pipelines.map((pipeline, index) => drawPipeline(pipeline, index, workers)));
  update("spares", spares.length ? [card(["Spare workers"], spares.map((worker) => drawWorker(worker)))] : []);
  update("events", status.events.toReversed().map(drawEvent));
}

/** Leaves alone what has not changed, so that text can be selected. */
function update(id, children) {
  const old = byId(id).children;
  if (old.length !== children.length || children.some((child, index) => !child.isEqualNode(old[index]))) {
    byId(id).replaceChildren(...children);
  }
}

function drawPipeline(pipeline, index, workers) {
  const stages = pipeline.stages.map((stage) => drawWorker(workers.get(stage.worker), stage));
  const title = [`Pipeline ${index + 1}`, tag(pipeline.state, pipeline.state === "serving" ? "good" : "slow")];
  const drawn = card([...title, element("small", "", `${pipeline.slots} slots; ${pipeline.reason}`)], stages);
  drawn.classList.add("pipeline");
  return drawn;
}

function drawWorker(worker, stage) {
  return element(
    "li",
    stage?.bottleneck ? "worker bottleneck" : "worker",
    element(
      "h3",
      "",
      stage ? `Layers ${stage.layers[0]}..${stage.layers[1]}` : "Idle",
      worker.draining ? tag("draining", "bad") : stage?.bottleneck ? tag("bottleneck", "slow") : null,
    ),
    element("p", "name", worker.id),
    element("p", "", `${worker.backend}: ${worker.device}`),
    element("p", "", worker.address),
    stage ? meter("busy", stage.busy, percent(stage.busy)) : null,
    meter("memory", (stage?.bytes ?? 0) / worker.memory_bytes, `${size(stage?.bytes ?? 0)} of ${size(worker.memory_bytes)}`),
  );
}

function drawEvent({ time, text, is_warning }) {
  const clock = new Date(1000 * time).toLocaleTimeString([], { hourCycle: "h23" });
  return element("li", is_warning ? "warning" : "", element("time", "", clock), element("span", "", text));
}

function meter(label, share, text) {
  const bar = Object.assign(element("progress", label), { value: share || 0 });
  return element("label", "meter", label, element("span", "", text), bar);
}

function tokenRate(count) {
  const [before, now] = [previous, performance.now()];
  previous = { count, now };
  return before && count >= before.count ? Math.round((1000 * (count - before.count)) / (now - before.now)) : 0;
}

function setState(text, mood) {
  const state = byId("state");
  if (state.textContent !== text) Object.assign(state, { textContent: text, className: `tag ${mood}` });
}

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

const card = (title, workers) => element("div", "card", element("h2", "", ...title), element("ol", "workers", ...workers));
const figure = (name, value) => element("div", "", element("dt", "", name), element("dd", "", value));
const tag = (text, mood) => element("span", `tag ${mood}`, text);
const percent = (share) => `${Math.round(100 * share)}%`;

refresh();
