// Sends one request, and applies its events to the page.

import { call, events } from "./api.js";
import { $, clipped, div, duration, isObject, percent, stages } from "./dom.js";
import { setState } from "./graph.js";
import { flushTexts, itemOf } from "./outputs.js";
import { requestBody } from "./request.js";
import { addTiming, drawTimings } from "./timings.js";

let run = null; // The latest run.

const HANDLERS = {
  accepted({ seed }) {
    run.accepted = performance.now();
    $("used-seed").textContent = `seed ${seed}`;
  },
  stage_began({ t }, stage) {
    stage.began = t;
    setState(stage, "running");
  },
  text({ t, item, text }, stage) {
    stage.first ??= t;
    itemOf(stage, item).write(text);
  },
  chunk({ t, item, value }, stage) {
    stage.first ??= t;
    itemOf(stage, item).chunk(value);
  },
  progress({ step, total }, stage) {
    stage.label.textContent = `${step}/${total}`;
    stage.fill.style.width = percent(step / total);
  },
  preview: ({ item, step, images }, stage) => itemOf(stage, item).preview(images, step, !stage.each),
  item: ({ item, output }, stage) => itemOf(stage, item).finish(output),
  stage_ended({ t, outcome, output, stats }, stage) {
    Object.assign(stage, { ended: t, stats: outcome === "done" ? stats : null });
    setState(stage, outcome);
    [output].flat().forEach((one, index) => {
      if (isObject(one) && Object.keys(one).length) itemOf(stage, index).finish(one);
    });
  },
  result({ warnings, seconds }) {
    run.seconds = seconds;
    $("warnings").append(...warnings.map((text) => div("warning", text)));
  },
  error({ error }) {
    throw new Error(error.message);
  },
};

function draw() {
  flushTexts();
  const elapsed = (performance.now() - run.accepted) / 1000;
  if (run.accepted) drawTimings(run.seconds ?? Math.max(run.latest, elapsed));
}

function animate() {
  draw();
  run.frame = requestAnimationFrame(animate);
}

function setBusy(busy) {
  const focused = document.activeElement;
  $("run").disabled = busy;
  $("cancel").disabled = !busy;
  if (focused.disabled) $(busy ? "cancel" : "run").focus();
}

function reset() {
  for (const id of ["error", "used-seed", "warnings", "outputs", "waterfall"]) $(id).replaceChildren();
  $("timings").hidden = true;
  for (const stage of stages.values()) {
    setState(stage, "waiting");
    stage.items = [];
    stage.shown = div("output", clipped("h3", stage.name), div(stage.each ? "items each" : "items"));
    Object.assign(stage.shown, { hidden: true, role: "group", ariaLabel: `Output of ${stage.name}` });
    $("outputs").append(stage.shown);
    addTiming(stage);
  }
}

export async function generate() {
  run = { abort: new AbortController(), latest: 0 };
  reset();
  setBusy(true);
  $("status").textContent = "Running";
  animate();
  try {
    const body = JSON.stringify(requestBody());
    for await (const event of events(await call("v1/generate", { method: "POST", body, signal: run.abort.signal }))) {
      run.latest = event.t ?? run.latest;
      HANDLERS[event.type]?.(event, stages.get(event.stage));
    }
    if (run.seconds === undefined) throw new Error("The connection closed before the result came.");
    $("status").textContent = `Done in ${duration(run.seconds)}`;
  } catch (error) {
    const failure = run.abort.signal.aborted ? null : error;
    $("status").textContent = failure ? "Failed" : "Cancelled";
    $("error").textContent = failure?.message ?? "";
    run.abort.abort();
  }
  cancelAnimationFrame(run.frame);
  for (const stage of stages.values()) {
    if (stage.state === "running") setState(stage, "stopped");
    if (stage.state === "waiting") setState(stage, "idle");
  }
  draw();
  setBusy(false);
}

export const cancel = () => run.abort.abort();
