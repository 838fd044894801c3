// Draws the pool, from the coordinator's status, once a second.

import { byId, call, element, keyed, update } from "./common.js";

const INTERVAL_MS = 1000;
const TIMEOUT_MS = 5000;
const FIGURES = ["tokens a second", "slots in use", "waiting", "failovers"];
const MODEL_MOODS = { serving: "good", waiting: "bad" };

/** The last count of generated tokens, and when it was read. */
let previous = null;
/** Ends the loop that is polling. */
let polling = new AbortController();

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("login").reset();
  byId("login").hidden = true;
  poll();
});

byId("forget").addEventListener("click", () => askForKey(""));

async function poll() {
  polling = new AbortController();
  const { signal } = polling;
  while (!signal.aborted) {
    const status = await fetchStatus().catch(() => "silent");
    if (signal.aborted) return;
    if (status === "locked") return askForKey(sessionStorage.getItem("key") ? "That key is wrong." : "");
    if (status === "silent") drawSilence();
    else draw(status);
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  }
}

async function fetchStatus() {
  const response = await call("view/status", { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.status === 401) return "locked";
  return response.ok ? await response.json() : "silent";
}

function askForKey(refusal) {
  polling.abort();
  sessionStorage.removeItem("key");
  clearPool();
  setState("locked", "", "");
  for (const id of ["figures", "events", "model"]) update(byId(id), []);
  drawChoice([]);
  byId("refusal").textContent = refusal;
  document.querySelector("main").hidden = true;
  byId("forget").hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

/** Nothing that was true a moment ago may pass for the present. The events stay, since each has its time. */
function drawSilence() {
  document.querySelector("main").hidden = false;
  clearPool();
  setState("no answer", "bad", "The coordinator does not answer. This page keeps trying.");
  drawFigures(FIGURES.map(() => "–"));
}

function clearPool() {
  previous = null;
  for (const id of ["overview", "pipelines", "spares"]) update(byId(id), []);
}

function draw(status) {
  const workers = new Map(status.workers.map((worker) => [worker.id, worker]));
  const placed = new Set(status.pipelines.flatMap((pipeline) => pipeline.stages.map((stage) => stage.worker)));
  const spares = status.workers.filter((worker) => !placed.has(worker.id)).map((worker) => drawWorker(worker));

  document.querySelector("main").hidden = false;
  byId("forget").hidden = !sessionStorage.getItem("key");
  // A model that is being replaced is listed twice.
  const names = [...new Set(status.models.filter((model) => model.state !== "loading").map((model) => model.name))];
  update(byId("model"), [new Text(names.length > 1 ? `${names.length} models` : status.model)]);
  drawChoice(names);
  if (status.ready) {
    setState("ready", "good", "");
  } else {
    const progress = status.slots > 0 ? ` (${percent(status.loaded)})` : "";
    setState("not ready", "bad", `Not ready: ${status.detail}${progress}`);
  }
  const rate = tokenRate(status.totals.generated_tokens).toLocaleString();
  drawFigures([rate, `${status.running} / ${status.slots}`, status.waiting, status.totals.failovers]);
  const coordinators = status.coordinators.length ? [drawCoordinators(status)] : [];
  update(byId("overview"), [drawModels(status.models), ...coordinators]);
  update(byId("pipelines"), status.pipelines.map((pipeline, index) => drawPipeline(pipeline, index, workers)));
  update(byId("spares"), spares.length ? [card(["Spare workers"], spares)] : []);
  update(byId("events"), status.events.toReversed().map(drawEvent));
}

function drawFigures(values) {
  const figure = (name, index) => element("div", "", element("dt", "", name), element("dd", "", values[index]));
  update(byId("figures"), FIGURES.map(figure));
}

/** The chat's choice stays for as long as the pool has that model. */
function drawChoice(names) {
  const select = byId("chosen");
  const chosen = select.value;
  update(select, names.map((name) => keyed(name, new Option(name, name))));
  const kept = names.includes(chosen) ? chosen : names[0];
  // Setting it would disturb a list that is open.
  if (select.value !== kept) select.value = kept;
  select.hidden = names.length < 2;
}

function drawModels(models) {
  const rows = models.map(({ name, fingerprint, state, detail, running, waiting, base }) => {
    const row = element(
      "li",
      "model",
      element("strong", "", name),
      tag(state, MODEL_MOODS[state] ?? "slow"),
      base ? element("small", "base", `an adapter on ${base}`) : null,
      element("small", "fingerprint", fingerprint),
      element("small", "load", `${running} running, ${waiting} waiting`),
      detail ? element("small", "why", detail) : null,
    );
    return keyed(`${name} ${fingerprint}`, row);
  });
  return listCard(["Models"], rows);
}

function drawCoordinators({ coordinators, epoch }) {
  const rows = coordinators.map(({ address, leads }) => {
    const role = leads ? tag("leads", "good") : tag("follows", "faint");
    return keyed(address, element("li", "coordinator", element("span", "address", address), role));
  });
  return listCard(["Coordinators", element("small", "", `epoch ${epoch}`)], rows);
}

function drawPipeline(pipeline, index, workers) {
  const stages = pipeline.stages.map((stage) => {
    const isBottleneck = stage.bottleneck && !pipeline.idle;
    return drawWorker(workers.get(stage.worker), stage, isBottleneck);
  });
  const state = tag(pipeline.state, pipeline.state === "serving" ? "good" : "slow");
  const title = [`Pipeline ${index + 1}: ${pipeline.model}`, state];
  const drawn = card([...title, element("small", "", `${pipeline.slots} slots; ${pipeline.reason}`)], stages);
  drawn.classList.add("pipeline");
  return drawn;
}

function drawWorker(worker, stage = null, isBottleneck = false) {
  const heading = element("h3", "", stage ? layers(...stage.layers) : "Idle");
  if (worker.draining) heading.append(tag("draining", "bad"));
  else if (isBottleneck) heading.append(tag("bottleneck", "slow"));
  const bytes = stage?.bytes ?? 0;
  const drawn = element(
    "li",
    isBottleneck ? "worker bottleneck" : "worker",
    heading,
    element("p", "name", worker.id),
    element("p", "", `${worker.backend}: ${worker.device}`),
    element("p", "", worker.address),
    stage ? meter("busy", stage.busy, percent(stage.busy)) : null,
    meter("memory", bytes / worker.memory_bytes, `${size(bytes)} of ${size(worker.memory_bytes)}`),
  );
  return keyed(worker.id, drawn);
}

function drawEvent({ time, text, is_warning }) {
  const clock = new Date(1000 * time).toLocaleTimeString([], { hourCycle: "h23" });
  const drawn = element("li", is_warning ? "warning" : "", element("time", "", clock), element("span", "", text));
  return keyed(`${time} ${text}`, drawn);
}

function meter(label, share, text) {
  const bar = Object.assign(element("progress", label), { value: share || 0 });
  return element("label", "meter", label, element("span", "", text), bar);
}

function tokenRate(count) {
  const before = previous;
  previous = { count, time: performance.now() };
  if (!before || count < before.count) return 0;
  return Math.round((1000 * (count - before.count)) / (previous.time - before.time));
}

/** The header has only a word or two, so that its height never changes. */
function setState(word, mood, detail) {
  byId("state").className = `tag ${mood}`;
  update(byId("state"), [new Text(word)]);
  byId("detail").hidden = !detail;
  update(byId("detail"), [new Text(detail)]);
}

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

/** The status gives a range without its end, and people read one with both. */
const layers = (first, end) => (end - first === 1 ? `Layer ${first}` : `Layers ${first}–${end - 1}`);
const card = (title, workers) => element("div", "card", element("h2", "", ...title), element("ol", "workers", ...workers));
const listCard = (title, rows) => element("section", "card", element("h2", "", ...title), element("ol", "", ...rows));
const tag = (text, mood) => element("span", `tag ${mood}`, text);
const percent = (share) => `${Math.round(100 * share)}%`;

poll();
