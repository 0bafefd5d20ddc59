// Lists the earlier runs, newest first. One can be selected, and several can be ticked for comparison.

import { compared, setCompared } from "./compare.js";
import { $, button, cached, clipped, div, el, refiller, setChildren, setText, small } from "./dom.js";
import { filesIn, urlOf } from "./files.js";
import { partsOf } from "./outputs.js";
import { settingsOf, textOf, titleOf } from "./record.js";
import { MAX_MB, MAX_RUNS, deleteRun, onChange, runs, selected } from "./runs.js";
import { showRun, statusOf } from "./selection.js";

/** Return the run's last picture or, if it has none, its last text. */
function thumbnail(run) {
  const parts = run.stages.flatMap(({ called, items }) => (called ? [] : items.map(partsOf))).reverse();
  const picture = parts.flatMap(({ values }) => filesIn(values, "$image"))[0];
  if (picture) return el("img", { src: urlOf(picture), alt: "", loading: "lazy" });
  return small("", parts.find(({ text }) => text)?.text.slice(0, 200) ?? "");
}

const tileOf = cached((run) => {
  const [picture, title, settings, status] = [div("thumbnail"), clipped("strong", ""), clipped("small", ""), small("state")];
  const open = button({ className: "open" }, picture, title, settings);
  open.onclick = () => showRun(run);
  const tick = el("input", { type: "checkbox", ariaLabel: `Compare run ${run.number}` });
  tick.onchange = () => setCompared(run, tick.checked);
  const element = el("li", { className: "tile" }, open, div("row", el("label", {}, tick, small("", "compare")), status));
  const showPicture = refiller(picture, () => [thumbnail(run)]);
  const update = () => {
    showPicture(run.status, run.status !== "running" && textOf(run, "chat")); // An interruption shortens that text later.
    setText(title, (title.title = titleOf(run)));
    setText(settings, (settings.title = settingsOf(run).map((pair) => pair.join(" ")).join(" · ")));
    setText(status, run.status === "done" ? `#${run.number}` : statusOf(run));
    element.dataset.state = run.status;
    open.ariaLabel = `Show run ${run.number}: ${title.title}`;
  };
  update();
  return { element, open, tick, update };
});

onChange((changes) => {
  for (const run of runs) {
    const tile = tileOf(run);
    if (changes.has(run)) tile.update();
    tile.open.ariaCurrent = run === selected;
    tile.tick.checked = compared.has(run);
  }
  setChildren($("tiles"), runs.map((run) => tileOf(run).element).reverse());
  $("gallery").hidden = !runs.length;
  const megabytes = runs.reduce((sum, { bytes }) => sum + bytes, 0) / 1e6;
  setText($("kept"), `${runs.length} of ${MAX_RUNS} runs · ${megabytes.toFixed(1)} of ${MAX_MB} MB in this browser`);
});

$("delete-all").onclick = () => {
  const ended = runs.filter(({ status }) => status !== "running");
  if (confirm("Delete all runs and chats from this browser?")) ended.forEach(deleteRun);
};
