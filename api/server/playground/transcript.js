// Shows the open chat, one question and answer for each run.

import { glimpse } from "./attachments.js";
import { turns } from "./chat.js";
import { $, button, cached, div, refiller, setChildren, setText, small } from "./dom.js";
import { filesIn } from "./files.js";
import { GrowingText, figure, partsOf } from "./outputs.js";
import { pipeline } from "./pipeline.js";
import { cutNote, isCut, questionOf, textOf } from "./record.js";
import { onChange } from "./runs.js";
import { showRun, statusOf } from "./selection.js";

/** Return the pictures and videos of the graph's stages, and the sound of the last one that has any. */
function answerFiles(run) {
  const from = (stage, kind) => {
    const joined = kind === "$audio" ? stage.sounds : [];
    const files = [...joined, ...filesIn(stage.items.map((item) => partsOf(item).values), kind)];
    return files.map((blob) => figure(run, stage, kind, blob));
  };
  const stages = run.stages.filter(({ called }) => !called);
  const sounds = stages.map((stage) => from(stage, "$audio")).findLast((some) => some.length) ?? [];
  return [...stages.flatMap((stage) => [...from(stage, "$image"), ...from(stage, "$video")]), ...sounds];
}

function notesOf(run) {
  const isDropped = run.status !== "running" && !run.handsFree && !textOf(run, "chat");
  return [
    ...run.stages.filter(({ called, items }) => !called && items.some(isCut)).map(cutNote),
    ...run.warnings,
    run.error,
    isDropped && "This message got no answer, so later turns leave it out.",
  ].filter(Boolean);
}

const turnOf = cached((run) => {
  const [words, answer, files, notes] = [div("text"), new GrowingText(), div("items media"), div("notes")];
  const attachments = run.form.files.flatMap((each) => (glimpse(each).length ? glimpse(each) : [small("", each.file.name)]));
  const question = div("bubble question", words, ...attachments);
  const details = button({ className: "link" });
  details.onclick = () => showRun(run);
  const reply = div("bubble answer", answer.element, files, notes, details);
  const showFiles = refiller(files, (status) => (status === "running" ? [] : answerFiles(run)));
  const showNotes = refiller(notes, (...texts) => texts.map((text) => small("cut", text)));
  const element = div("turn", question, reply);
  const update = () => {
    setText(words, questionOf(run));
    answer.set(textOf(run, "chat"));
    showFiles(run.status, ...run.stages.map(({ sounds }) => sounds));
    showNotes(...notesOf(run));
    setText(details, `Run ${run.number} · ${statusOf(run)}`);
    reply.hidden = run.handsFree && !pipeline.chat;
    element.ariaBusy = run.status === "running";
  };
  update();
  return { element, update };
});

onChange((changes) => {
  const shown = turns();
  const isLonger = shown.length > $("turns").childElementCount;
  for (const run of shown) if (changes.has(run)) turnOf(run).update();
  setChildren($("turns"), shown.map((run) => turnOf(run).element));
  if (isLonger) $("transcript").scrollTop = 0; // The box is reversed, so this is its end.
  // A pipeline that only transcribes has a transcript once hands-free mode has made one.
  $("conversation").hidden = !pipeline.chat && !shown.length;
});
