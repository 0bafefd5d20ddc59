// The record of one run: plain data, which the server's events fill in and the browser can store.

import { isObject } from "./dom.js";
import { pipeline } from "./pipeline.js";

export const PREVIEWS = 8; // The previews that a run asks for, and keeps beside its picture.
const CHUNKS = 50; // Only this many of a generator's latest chunks are kept.

export const newId = () => `${Date.now()}-${Math.random().toString(36).slice(2)}`;

/** `form` is what the form held, `body` is the request, and `chat` is the id of the chat that this is a turn of. */
export function newRun({ form, body, chat = null }) {
  const { model, fingerprint, answers } = pipeline;
  const run = {
    id: newId(), time: Date.now(), name: "", model, fingerprint, answers, form, body, chat,
    status: "running", // Then done, failed, cancelled or interrupted.
    seconds: 0, warnings: [], error: "", stages: [],
  };
  for (const { name, each, only_called: called, parameters } of pipeline.stages) {
    const limit = "max_new_tokens" in parameters ? "max_new_tokens" : "max_tokens";
    Object.assign(stageOf(run, name), { each: each || called, called, limit });
  }
  return run;
}

/** A stage is added if it is unknown: the server's config may have changed since the page last asked. */
export function stageOf(run, name) {
  const known = run.stages.find((stage) => stage.name === name);
  if (known) return known;
  run.stages.push({ name, limit: "max_tokens", state: "waiting", share: 0, items: [], sounds: [] });
  return run.stages.at(-1);
}

/** Return the record of a stage's calls, which are its items. A stage that also runs in the graph has a second one for them. */
function callsOf(run, name) {
  const stage = stageOf(run, name);
  return stage.called ? stage : Object.assign(stageOf(run, `${name} (calls)`), { each: true, called: true, limit: stage.limit });
}

/** Return what one item of a stage has made. A stage without `each` has one item. */
export function itemOf(stage, index) {
  index ??= 0;
  while (stage.items.length <= index) stage.items.push({ text: "", chunks: [], previews: [] });
  return stage.items[index];
}

function keepLatest(list, value, most) {
  list.push(value);
  if (list.length > most) list.shift();
}

/** Move a stage's progress bar, but never back. The number of items is unknown, so the bar only nears its end. */
function advance(stage, item, step, total) {
  const done = (item ?? 0) + (total > 0 ? Math.min(1, step / total) : 0);
  const share = item === null ? done : done / (done + 1);
  if (share < stage.share) return;
  stage.share = share;
  stage.label = [item !== null && `${stage.called ? "call" : "item"} ${item + 1}`, total > 1 && `${step}/${total}`].filter(Boolean).join(" · ");
}

const HANDLERS = {
  accepted(run, { seed }) {
    run.seed = seed;
  },
  stage_began(run, { t }, stage) {
    Object.assign(stage, { began: t, state: "running" });
  },
  text(run, { t, item, text }, stage) {
    stage.first ??= t;
    itemOf(stage, item).text += text;
  },
  chunk(run, { t, item, value }, stage) {
    stage.first ??= t;
    keepLatest(itemOf(stage, item).chunks, { value }, CHUNKS);
  },
  progress(run, { item, step, total }, stage) {
    advance(stage, item, step, total);
  },
  preview(run, { item, step, images }, stage) {
    keepLatest(itemOf(stage, item).previews, { step, images }, stage.each ? 1 : PREVIEWS);
  },
  item(run, { item, output }, stage) {
    Object.assign(itemOf(stage, item), { output, chunks: [] });
    advance(stage, item, 1, 1);
  },
  call(run, event, stage) {
    HANDLERS.item(run, event, stage);
    stage.ended = event.t;
    if (stage.name === event.stage) stage.stats = event.stats;
  },
  stage_ended(run, { t, outcome, output, stats }, stage) {
    Object.assign(stage, { ended: t, state: outcome, stats: outcome === "done" ? stats : null });
    [output].flat().forEach((one, index) => {
      if (!isObject(one) || !Object.keys(one).length) return;
      Object.assign(itemOf(stage, index), { output: stage.items[index].output ?? one, chunks: [] });
    });
  },
  result(run, { warnings, seconds }) {
    Object.assign(run, { warnings, seconds });
    for (const stage of run.stages) if (stage.called && stage.state === "running") stage.state = "done";
  },
};

export function apply(run, event) {
  run.seconds = Math.max(run.seconds, event.t);
  if (event.call === undefined) return HANDLERS[event.type]?.(run, event, event.stage && stageOf(run, event.stage));
  const stage = callsOf(run, event.stage);
  Object.assign(stage, { began: stage.began ?? event.t, state: "running" });
  HANDLERS[event.type]?.(run, { ...event, item: event.call }, stage);
}

export function finish(run, status, error = "") {
  Object.assign(run, { status, error });
  for (const stage of run.stages) stage.state = { running: "stopped", waiting: "idle" }[stage.state] ?? stage.state;
}

/** Return the text, so far, that a route such as `chat` answers with. */
export function textOf(run, route) {
  const [name, ...path] = run.answers[route] ?? [];
  const texts = run.stages.find((stage) => stage.name === name)?.items.map(({ text, output }) => {
    const pieces = [path.reduce((value, key) => value?.[key], output)].flat();
    return pieces.every((piece) => typeof piece === "string") ? pieces.join("") : text;
  });
  return texts?.join("\n") ?? "";
}

/** Return what was typed, and then what was heard. */
export const questionOf = (run) => [run.form.prompt, textOf(run, "transcriptions").trim()].filter(Boolean).join("\n");

export const isCut = (item) => item.isCut || item.output?.finish_reason === "length";
export const cutNote = (stage) => `Cut off at the token limit. Raise ${stage.limit} of ${stage.name} for a longer answer.`;

export function titleOf(run) {
  const given = [...Object.values(run.form.inputs).filter((value) => typeof value === "string"), run.form.files[0]?.file.name];
  return run.name || (questionOf(run).trim() || given[0] || `Run ${run.number}`).slice(0, 200);
}

/** Return a file name without its extension, such as `dunes-at-noon-seed7-painter`. */
export function fileStem(run, ...more) {
  const words = titleOf(run).toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? ["run"];
  const seed = run.seed === undefined ? [] : [`seed${run.seed}`];
  return [[...words.slice(0, 8).join("-")].slice(0, 48).join(""), ...seed, ...more].join("-");
}

/** Return the seed, and each field that was changed, as [label, text]. */
export function settingsOf(run) {
  const changed = Object.entries(run.form.texts).filter(([key]) => key !== "seed");
  const seed = run.seed === undefined ? [] : [["seed", `${run.seed}`]];
  return [...seed, ...changed.map(([key, text]) => [key.replace(/^request\./, ""), text])];
}
