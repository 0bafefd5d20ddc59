// Shows the selected run: its stages' states, outputs and timings, and what can be done with it.

import { chatId, openChat } from "./chat.js";
import { $, div, duration, refiller, setText, small } from "./dom.js";
import { download, toJSON } from "./files.js";
import { fillForm } from "./form.js";
import { showStates } from "./graph.js";
import { outputsView } from "./outputs.js";
import { pipeline } from "./pipeline.js";
import { clearProblems } from "./problems.js";
import { fileStem, settingsOf, titleOf } from "./record.js";
import { isBusy } from "./run.js";
import { changed, deleteRun, onChange, select, selected } from "./runs.js";
import { showTimings } from "./timings.js";

export function statusOf({ status, seconds }) {
  if (status === "done" && seconds) return `Done in ${duration(seconds)}`;
  return status[0].toUpperCase() + status.slice(1);
}

/** Select a run, and bring its outputs into view. */
export function showRun(run) {
  select(run);
  $("selection").closest("section").scrollIntoView({ block: "nearest" });
}

let outputs = null;
const showOutputs = refiller($("outputs"), (run) => {
  outputs = run && outputsView(run);
  $("name").value = run?.name ?? "";
  return run ? [outputs.element] : [];
});
const showSettings = refiller($("used"), (run) => (
  run ? settingsOf(run).map(([label, text]) => small("chip", `${label} ${text}`)) : []
));
const showWarnings = refiller($("warnings"), (error, ...warnings) => [
  ...(error ? [div("warning bad", error)] : []), ...warnings.map((text) => div("warning", text)),
]);

onChange(() => {
  const run = selected;
  showStates(run);
  showTimings(run);
  showOutputs(run);
  outputs?.update();
  showSettings(run, run?.seed);
  const origin = run && run.fingerprint !== pipeline.fingerprint ? [`This run was made by another config, of ${run.model}.`] : [];
  showWarnings(run?.error, ...origin, ...(run?.warnings ?? []));
  setText($("status"), run ? statusOf(run) : "");
  $("selection").hidden = !run;
  if (!run) return;
  setText($("number"), `Run ${run.number}`);
  $("name").placeholder = titleOf({ ...run, name: "" });
  $("rerun").ariaDisabled = isBusy();
  $("delete").ariaDisabled = run.status === "running";
  $("resume").hidden = !run.chat || run.chat === chatId() || run.model !== pipeline.model;
});

$("name").oninput = () => {
  selected.name = $("name").value.trim();
  changed(selected);
};

$("edit").onclick = () => {
  const { form, seed } = selected;
  clearProblems();
  fillForm({ ...form, texts: { ...form.texts, seed: `${seed ?? ""}` } });
  $("prompt").focus();
};

$("resume").onclick = () => openChat(selected.chat);

/** Save the run as JSON. Its `request` can be posted to /v1/generate as it is. */
$("save").onclick = async () => {
  const run = selected;
  const made = run.stages.filter(({ items, sounds }) => items.length || sounds.length).map(({ name, items, sounds }) => (
    [name, { items: items.map(({ output, text }) => output ?? { text }), sounds: sounds.map(($audio) => ({ $audio })) }]
  ));
  const { model, status, error, warnings } = run;
  const about = { name: titleOf(run), time: new Date(run.time).toISOString(), model, status, error, warnings };
  const json = await toJSON({ ...about, request: { ...run.body, seed: run.seed }, stages: Object.fromEntries(made) }, 2);
  download(new Blob([json], { type: "application/json" }), `${fileStem(run)}.json`);
};

$("delete").onclick = () => {
  if (selected.status !== "running" && confirm(`Delete run ${selected.number}?`)) deleteRun(selected);
};
