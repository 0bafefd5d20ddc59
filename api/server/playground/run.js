// Sends one request at a time, and fills its record from the server's events.

import { Unreachable, call, events } from "./api.js";
import { attached } from "./attachments.js";
import { chatId, history } from "./chat.js";
import { $ } from "./dom.js";
import { toJSON, withBlobs } from "./files.js";
import { hasQuestion, readForm, setQuestion, showError } from "./form.js";
import { modelField } from "./models.js";
import { pipeline } from "./pipeline.js";
import { stopSound } from "./playback.js";
import { Problem, clearProblems, sentence } from "./problems.js";
import { apply, finish, newRun, textOf } from "./record.js";
import { requestBody, streamed } from "./request.js";
import { addRun, changed, redraw } from "./runs.js";
import { Speaker } from "./speaker.js";

const TICK_MS = 50;
let abort = null; // The AbortController of the request that is running.

export const isBusy = () => abort !== null;

/** The buttons keep their focus, which `disabled` would take from them. */
function setBusy(controller) {
  abort = controller;
  $("run").ariaDisabled = isBusy();
  $("cancel").ariaDisabled = !isBusy();
  redraw();
}

/** Run a request. Until the server accepts it, nothing on the page changes, so a refusal erases nothing. */
async function send(run, { onAccepted, onEnded } = {}) {
  let speaker, ticker, failure;
  setBusy(new AbortController());
  const { signal } = abort;
  try {
    const response = await call("v1/generate", { method: "POST", body: await toJSON(streamed(run.body)), signal });
    for await (const event of events(response)) {
      if (event.type === "accepted") {
        const began = performance.now();
        ticker = setInterval(() => {
          run.seconds = Math.max(run.seconds, (performance.now() - began) / 1000);
          redraw(run);
        }, TICK_MS);
        speaker = new Speaker(run);
        addRun(run);
        onAccepted?.();
      }
      apply(run, await speaker.hear(withBlobs(event)));
      changed(run);
    }
    finish(run, "done");
  } catch (error) {
    failure = signal.aborted ? null : error;
    if (failure) finish(run, error instanceof Unreachable ? "interrupted" : "failed", sentence(error.message));
    else finish(run, "cancelled");
    abort.abort();
  }
  clearInterval(ticker);
  setBusy(null);
  if (speaker) {
    speaker.keep();
    onEnded?.();
    changed(run);
  }
  if (failure) showError(failure);
}

/** Run what the form holds. In a chat, that is the next turn. */
export function submit() {
  if (isBusy()) return;
  clearProblems();
  try {
    const form = readForm();
    if (!pipeline.chat) return void send(newRun({ form, body: requestBody(form) }));
    if (!hasQuestion() && !Object.keys(form.inputs).length) {
      throw new Problem(pipeline.promptInput ? $("prompt") : $("run"), "There is no message to send yet.");
    }
    const run = newRun({ form, body: requestBody(form, history()), chat: chatId() });
    send(run, { onAccepted: () => takeQuestion(form), onEnded: () => returnUnanswered(run) });
  } catch (error) {
    showError(error).focus();
  }
}

/** Take a question out of the form, but not what was added to it while the request was on its way. */
function takeQuestion({ prompt, files }) {
  const typed = $("prompt").value;
  const rest = typed.startsWith(prompt) ? typed.slice(prompt.length) : typed;
  setQuestion({ prompt: rest, files: attached.filter((each) => !files.includes(each)) });
}

/** Move a question that got no answer from the chat back to the form, unless another one is there. */
function returnUnanswered(run) {
  if (run.status === "done" || textOf(run, "chat") || hasQuestion()) return;
  run.chat = null;
  setQuestion(run.form);
}

/** Send a run's request again, with the seed that it had. The new run is not a turn of any chat. */
export function rerun({ form, body, seed }) {
  if (isBusy()) return;
  clearProblems();
  send(newRun({ form, body: { ...body, model: modelField().model, seed } }));
}

export function cancel() {
  if (!isBusy()) return;
  abort.abort();
  stopSound();
}
