// Shows the ticked runs side by side, under a table of what differs between their requests.

import { $, clipped, el, refiller, small } from "./dom.js";
import { outputsView } from "./outputs.js";
import { questionOf, settingsOf, titleOf } from "./record.js";
import { onChange, redraw, runs } from "./runs.js";

export const compared = new Set();
let views = [];

export function setCompared(run, isCompared) {
  if (isCompared) compared.add(run);
  else compared.delete(run);
  redraw();
}

const factsOf = (run) => new Map([
  ["config", `${run.model} (${run.fingerprint})`],
  ["question", questionOf(run) || "none"],
  ["files", run.form.files.map(({ file, input }) => `${input}: ${file.name}`).join(", ") || "none"],
  ...settingsOf(run),
]);

function table(some) {
  const facts = some.map(factsOf);
  const row = (label, cells, className = "") => (
    el("tr", { className }, el("th", { scope: "row" }, label), ...cells.map((cell) => el("td", {}, cell)))
  );
  const differences = [...new Set(facts.flatMap((each) => [...each.keys()]))]
    .map((label) => [label, facts.map((each) => each.get(label) ?? "default")])
    .filter(([, texts]) => new Set(texts).size > 1);
  const heads = some.map((run) => el("th", { scope: "col" }, small("", `Run ${run.number}`), clipped("div", titleOf(run))));
  views = some.map(outputsView);
  return el(
    "table", {},
    el("thead", {}, el("tr", {}, el("td", {}), ...heads)),
    el("tbody", {}, ...differences.map((each) => row(...each, "difference")), row("output", views.map((view) => view.element))),
  );
}

const showTable = refiller($("columns"), () => {
  const some = runs.filter((run) => compared.has(run));
  views = [];
  return some.length > 1 ? [table(some)] : [small("", "Tick another run to compare it with this one.")];
});

onChange(() => {
  for (const run of compared) if (!runs.includes(run)) compared.delete(run);
  $("comparison").hidden = !compared.size;
  showTable(...[...compared].flatMap((run) => [run, run.status, run.name]));
  for (const view of views) view.update();
});

$("uncompare").onclick = () => [...compared].forEach((run) => setCompared(run, false));
