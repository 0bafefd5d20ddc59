// The playground's entry point. It builds the page from /v1/pipeline, polls the load, and binds the controls.
// run.js is the file to read next.

import { askForKey, call } from "./api.js";
import { $, next, stages } from "./dom.js";
import { buildGraph, showLoad } from "./graph.js";
import { attachAll, buildInputs, buildParameters } from "./request.js";
import { cancel, generate } from "./run.js";

const POLL_MS = 400;

async function pollServer() {
  for (;;) {
    try {
      if (!stages.size) build(await (await call("v1/pipeline")).json());
      showLoad(await (await call("v1/pipeline/load")).json());
      $("connection").textContent = "";
    } catch (error) {
      $("load").textContent = "";
      if (error.status === 401) {
        await askForKey();
        continue;
      }
      const cause = error.status ? error.message : "The server cannot be reached";
      const notice = `${cause.replace(/\.$/, "")}. Trying again…`;
      if ($("connection").textContent !== notice) $("connection").textContent = notice;
    }
    await new Promise((go) => setTimeout(go, POLL_MS));
    while (document.hidden) await next(document, "visibilitychange");
  }
}

function build(pipeline) {
  document.title = `${pipeline.model} · omnistage`;
  $("model").textContent = pipeline.model;
  buildInputs(pipeline.inputs);
  for (const stage of pipeline.stages) {
    stages.set(stage.name, stage);
    buildParameters(stage);
  }
  document.querySelector("main").hidden = false;
  buildGraph();
  $("prompt").focus();
}

$("request").onsubmit = (event) => {
  event.preventDefault();
  generate();
};
$("request").addEventListener("invalid", ({ target }) => { // Open the field's boxes, or the browser cannot point at it.
  for (let box = target; (box = box.parentElement.closest("details")); ) box.open = true;
}, true);
$("cancel").onclick = cancel;
$("pick").onclick = () => $("picker").click();
$("picker").onchange = ({ target }) => {
  attachAll(target.files);
  target.value = ""; // The same file can then be chosen again.
};
document.onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || !stages.size) return;
  event.preventDefault();
  $("run").click();
};
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // An office program copies a picture of the text along with the text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attachAll(files);
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") attachAll(event.dataTransfer.files);
};
pollServer();
