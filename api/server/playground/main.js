// The playground's entry point. It builds the page from /v1/pipeline, polls the load, and binds the controls.
// run.js and record.js are the files to read next.

import { Refusal, Unreachable, askForKey, call } from "./api.js";
import { attachAll } from "./attachments.js";
import { loadChats, openChat } from "./chat.js";
import { $, next, notify, setText } from "./dom.js";
import { buildForm, loadDraft } from "./form.js";
import "./gallery.js";
import { buildGraph, showLoad } from "./graph.js";
import { canGoHandsFree, isHandsFree, startHandsFree, stopHandsFree } from "./handsfree.js";
import { isRecording, startRecording, stopRecording } from "./microphone.js";
import { chooseModel, loadModels, modelField, models, withModel } from "./models.js";
import { pipeline, setPipeline } from "./pipeline.js";
import { stopSound } from "./playback.js";
import { clearProblem, sentence } from "./problems.js";
import { cancel, isBusy, rerun, submit } from "./run.js";
import { loadRuns, redraw, runs, select, selected } from "./runs.js";
import "./transcript.js";

const POLL_MS = 400;

async function pollServer() {
  let isDown = false;
  for (;;) {
    try {
      if (isDown || !pipeline) await loadModels();
      await refresh();
      setText($("connection"), "");
      if (isDown) [$("run"), $("hands-free")].forEach(clearProblem); // Those errors were about the server.
      isDown = false;
    } catch (error) {
      if (!(error instanceof Refusal || error instanceof Unreachable)) console.error(error);
      isDown = true;
      $("load").textContent = "";
      if (error.status === 401) {
        await askForKey();
        continue;
      }
      setText($("connection"), `${sentence(error.message)} Trying again…`);
    }
    await new Promise((go) => setTimeout(go, POLL_MS));
    while (document.hidden) await next(document, "visibilitychange");
  }
}

/** Show the chosen pipeline's load, and rebuild the page if that is not the pipeline that it shows. */
async function refresh() {
  const { model } = modelField();
  const isStillChosen = () => modelField().model === model;
  const load = await (await call(withModel("v1/pipeline/load"))).json();
  if (isStillChosen() && load.fingerprint !== pipeline?.fingerprint) {
    const description = await (await call(withModel("v1/pipeline"))).json();
    if (isStillChosen() && description.fingerprint !== pipeline?.fingerprint) build(description);
  }
  if (load.fingerprint === pipeline?.fingerprint) showLoad(load);
}

/** Nothing can be sent until the form is the new pipeline's. A failure is left for `pollServer` to report. */
async function switchTo(model) {
  const main = document.querySelector("main");
  main.inert = true;
  cancel();
  chooseModel(model);
  await refresh().catch(() => {});
  main.inert = false;
  $("prompt").focus();
}

function build(description) {
  const isExpected = !pipeline || (pipeline.model !== description.model && models.includes(pipeline.model));
  stopHandsFree();
  setPipeline(description);
  const { model, chat } = pipeline;
  document.title = `${model} · omnistage`;
  $("model").textContent = model;
  const main = document.querySelector("main");
  Object.assign(main, { hidden: false, className: chat ? "chats" : "" });
  $(chat ? "conversation" : "asking").append($("request"));
  $("conversation").hidden = !chat;
  $("conversation-title").textContent = chat ? "Chat" : "Transcript";
  $("new-chat").textContent = chat ? "New chat" : "New transcript";
  $("run").firstChild.data = chat ? "Send" : "Run";
  $("run").lastChild.textContent = chat ? "Enter" : "Ctrl/⌘ Enter";
  $("record").hidden = !pipeline.audioInput;
  $("hands-free").hidden = !canGoHandsFree();
  buildForm();
  buildGraph();
  if (isExpected) select(runs.findLast((run) => run.model === model));
  else notify("config", `The server now runs another config, ${model}. Your runs and what you typed are kept.`);
  redraw();
  $("prompt").focus();
}

$("request").onsubmit = async (event) => {
  event.preventDefault();
  if (isBusy() || event.target.closest("[inert]")) return;
  stopHandsFree();
  await stopRecording();
  submit();
};
$("models").onchange = ({ target }) => switchTo(target.value);
$("rerun").onclick = async () => {
  const run = selected;
  if (!isBusy() && run.model !== pipeline.model && models.includes(run.model)) await switchTo(run.model);
  rerun(run);
};
$("cancel").onclick = cancel;
$("new-chat").onclick = () => openChat();
$("silence").onclick = stopSound;
$("record").onclick = () => {
  stopHandsFree();
  if (isRecording()) stopRecording();
  else startRecording();
};
$("hands-free").onclick = async () => {
  if (isHandsFree()) return stopHandsFree();
  cancel();
  await stopRecording();
  startHandsFree();
};
$("pick").onclick = () => $("picker").click();
$("picker").onchange = ({ target }) => {
  attachAll(target.files);
  target.value = ""; // The same file can then be chosen again.
};
document.addEventListener("chatchange", () => {
  stopHandsFree();
  stopSound();
  clearProblem($("prompt"));
});
document.addEventListener("play", stopSound, true); // A player takes over from the sound that is arriving.
document.onkeydown = (event) => {
  if (event.key !== "Enter" || event.isComposing || !pipeline) return;
  const sendsMessage = pipeline.chat && event.target === $("prompt") && !event.shiftKey;
  if (!(event.ctrlKey || event.metaKey || sendsMessage)) return;
  event.preventDefault();
  if (!event.repeat) $("request").requestSubmit();
};
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // An office program copies a picture of the text along with the text.
  if (!pipeline || !files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attachAll(files);
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!pipeline || !event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") attachAll(event.dataTransfer.files);
};

await Promise.all([loadDraft(), loadRuns(), loadChats()]);
pollServer();
