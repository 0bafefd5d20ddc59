// A chat is the runs that share its id. This file finds the open chat's turns, and makes the history from them.

import { $ } from "./dom.js";
import { pipeline } from "./pipeline.js";
import { newId, questionOf, textOf } from "./record.js";
import { redraw, runs } from "./runs.js";
import { get, put } from "./store.js";

let opened = new Map(); // The id of the open chat, by model.

export async function loadChats() {
  opened = (await get("draft", "chats")) ?? opened;
}

export const chatId = () => opened.get(pipeline.model) ?? `first of ${pipeline.model}`;
export const turns = () => runs.filter((run) => run.chat === chatId());

/** Open an earlier chat, or a new one. The turns of the one that was open stay among the runs. */
export function openChat(id = newId()) {
  put("draft", "chats", opened.set(pipeline.model, id));
  document.dispatchEvent(new Event("chatchange"));
  redraw();
  $("prompt").focus();
}

/** Return a turn's question as content parts. Speech goes as its transcript, so it is not transcribed again. */
function partsOf(run) {
  const isTranscribed = Boolean(textOf(run, "transcriptions").trim());
  const files = run.form.files.flatMap(({ file, kind, input }) => {
    const type = kind === "$bytes" ? input : kind.slice(1);
    const isRead = pipeline.chat.media.includes(type) && !(type === "audio" && isTranscribed);
    return isRead ? [{ type, [type]: { [kind]: file } }] : [];
  });
  return questionOf(run) ? [...files, { type: "text", text: questionOf(run) }] : files;
}

/** Return the open chat's messages. A question without an answer is left out, unless the speaker just went on talking. */
export function history() {
  const messages = [];
  let parts = [];
  for (const run of turns()) {
    const answer = textOf(run, "chat");
    if (answer || run.handsFree) parts.push(...partsOf(run));
    if (!answer) continue;
    const content = parts.every(({ type }) => type === "text") ? parts.map(({ text }) => text).join("\n") : parts;
    messages.push({ role: "user", content }, { role: "assistant", content: answer });
    parts = [];
  }
  return messages;
}
