// The runs that this browser keeps, within a bound, and the one that is selected. Views redraw when they change.

import { isObject, notify } from "./dom.js";
import { urlOf } from "./files.js";
import { finish } from "./record.js";
import { getAll, put, remove } from "./store.js";

export const MAX_RUNS = 200;
export const MAX_MB = 500;
const KEEP_EVERY_MS = 2000; // How often a run is stored while it runs.

export const runs = []; // Oldest first.
export let selected = null;
const views = [];
const stale = new Set(); // The runs that have changed since the views were drawn.
const unstored = new Set();
let frame = 0;
let removed = 0; // How many runs the bound has removed since the page was loaded.

/** Call `draw` after any change, at most once a frame, with the set of the runs that changed. */
export const onChange = (draw) => views.push(draw);

export function redraw(...some) {
  some.forEach((run) => stale.add(run));
  frame ||= requestAnimationFrame(() => {
    const changes = new Set(stale);
    stale.clear();
    frame = 0;
    for (const draw of views) draw(changes);
  });
}

/** Redraw a run and store it: at once if it has ended, and otherwise soon. */
export function changed(run) {
  if (!runs.includes(run)) return;
  redraw(run);
  unstored.add(run);
  if (run.status !== "running") storeChanges();
}

/** Yield the strings and the files at any depth of a value. */
function* contents(value) {
  if (typeof value === "string" || value instanceof Blob) yield value;
  else if (isObject(value)) for (const part of Object.values(value)) yield* contents(part);
}

function storeChanges() {
  if (!unstored.size) return;
  for (const run of unstored) {
    run.bytes = [...new Set(contents(run))].reduce((sum, part) => sum + (part.size ?? part.length), 0);
    put("runs", run.id, run);
  }
  unstored.clear();
  const before = runs.length;
  const bytes = () => runs.reduce((sum, run) => sum + run.bytes, 0);
  while (runs.length > MAX_RUNS || (runs.length > 1 && bytes() > MAX_MB * 1e6)) deleteRun(runs[0]);
  if (runs.length === before) return;
  removed += before - runs.length;
  const which = removed === 1 ? "the oldest run was" : `the ${removed} oldest runs were`;
  notify("bound", `This browser keeps ${MAX_RUNS} runs and ${MAX_MB} MB, so ${which} removed. Save the runs that you need.`);
}

setInterval(storeChanges, KEEP_EVERY_MS);
addEventListener("pagehide", storeChanges);

export function addRun(run) {
  run.number = Math.max(0, ...runs.map(({ number }) => number)) + 1;
  runs.push(run);
  select(run);
  changed(run);
  storeChanges();
}

export function deleteRun(run) {
  runs.splice(runs.indexOf(run), 1);
  unstored.delete(run);
  remove("runs", run.id);
  // An object URL keeps its file in memory. The files of `form` may still be attached, or be another run's too.
  for (const part of contents(run.stages)) if (part instanceof Blob) URL.revokeObjectURL(urlOf(part));
  select(selected === run ? runs.at(-1) : selected);
}

export function select(run) {
  selected = run ?? null;
  redraw();
}

export async function loadRuns() {
  runs.push(...((await getAll("runs")) ?? []).sort((a, b) => a.time - b.time));
  for (const run of runs.filter(({ status }) => status === "running")) {
    finish(run, "interrupted", "The page was closed or reloaded before the run ended.");
  }
}
