// Hands-free mode: the server finds the turns in what the microphone hears, and each becomes a run of the open chat.

import { Refusal } from "./api.js";
import { attached } from "./attachments.js";
import { chatId, history } from "./chat.js";
import { $, notify, setText } from "./dom.js";
import { fromBase64, wav } from "./files.js";
import { readFields, showError } from "./form.js";
import { pipeline } from "./pipeline.js";
import { Playback, stopSound } from "./playback.js";
import { Problem, clearProblems, sentence } from "./problems.js";
import { FORMAT, Realtime } from "./realtime.js";
import { finish, itemOf, newRun, stageOf } from "./record.js";
import { requestBody } from "./request.js";
import { addRun, changed } from "./runs.js";

const ENDINGS = { completed: "done", incomplete: "done", cancelled: "cancelled" };
let session = null;

export const isHandsFree = () => session !== null;
export const canGoHandsFree = () => (
  pipeline.routes.includes("realtime") && Boolean(pipeline.answers.transcriptions ?? pipeline.chat?.media.includes("audio"))
);

/** Return the stage of a run that answers a route, marked as running unless it has ended. */
function workingStage(run, route) {
  const stage = stageOf(run, run.answers[route][0]);
  if (stage.state === "waiting") stage.state = "running";
  return stage;
}

function end(run, status, error) {
  if (run?.status !== "running") return;
  for (const stage of run.stages) if (status === "done" && stage.state === "running") stage.state = "done";
  finish(run, status, error);
  changed(run);
}

/** One of the server's responses: its text, and its sound as far as that was heard. */
class Answer {
  #pieces = [];
  #item;
  #playback;
  itemId; // Only an answer that is spoken has one, since only that can be truncated.
  isDone = false;
  isInterrupted = false;

  /** `speech` is the question. `runOf` makes its run, which a cough never needs. */
  constructor(speech, runOf) {
    Object.assign(this, { speech, runOf });
  }

  get #record() {
    const stage = workingStage(this.runOf(this.speech), "chat");
    return (this.#item ??= itemOf(stage, stage.items.length));
  }

  write({ type, item_id, delta }) {
    if (type === "response.output_audio_transcript.delta") this.itemId = item_id;
    this.#record.text += delta;
    changed(this.speech.run);
  }

  /** Keep only the words that the server says were heard. */
  rewrite(text) {
    this.#record.text = text;
    changed(this.speech.run);
  }

  play({ item_id, delta }) {
    if (this.isInterrupted) return;
    const samples = new Int16Array(fromBase64(delta).buffer);
    this.itemId = item_id;
    this.#pieces.push(samples);
    (this.#playback ??= new Playback()).add({ ...FORMAT, samples });
    workingStage(this.runOf(this.speech), "speech");
  }

  /** Stop the sound. Return the milliseconds that were played, or null if the whole answer was. */
  interrupt() {
    if (this.isInterrupted) return null;
    this.isInterrupted = true;
    if (!this.itemId) return null;
    const played = Math.round((this.#playback?.stop() ?? 0) * FORMAT.rate);
    const samples = new Blob(this.#pieces);
    if (this.isDone && 2 * played >= samples.size) return null;
    this.#pieces = [samples.slice(0, 2 * played)];
    this.speech.run.warnings.push("You interrupted this answer, so only what you heard is kept.");
    changed(this.speech.run);
    this.keepSound();
    return Math.floor((1000 * played) / FORMAT.rate);
  }

  keepSound() {
    if (!this.#playback) return;
    stageOf(this.speech.run, this.speech.run.answers.speech[0]).sounds = [wav(this.#pieces, FORMAT)];
    changed(this.speech.run);
  }

  finish({ response: { status, status_details }, warnings = [] }) {
    this.isDone = true;
    if (status === "failed" || warnings.length) this.runOf(this.speech).warnings.push(...warnings);
    if (status === "incomplete") this.#record.isCut = true;
    this.keepSound();
    const message = status_details?.error?.message;
    end(this.speech.run, ENDINGS[status] ?? "failed", message && sentence(message));
  }
}

/** Turns the events of one connection into runs. */
class Session {
  #speeches = new Map(); // By item id, in order: {start, file, run}. A cough is removed.
  #answers = new Map(); // By response id, in order.
  #fields;

  constructor() {
    this.connection = new Realtime({
      intent: pipeline.chat ? "realtime" : "transcription",
      onEvent: (event) => this.#handlers[event.type]?.(event),
      onLevel: (level) => $("level").style.setProperty("--level", level),
      onFailure: (error) => this.#fail(error),
    });
  }

  async open() {
    try {
      this.#fields = readFields();
      if (attached.length) notify("hands-free", "Hands-free mode does not send the attached files. They stay in the form.");
      await this.connection.open(pipeline.chat ? history() : [], () => this.#fields);
    } catch (error) {
      this.#fail(error);
    }
  }

  #fail(error) {
    if (session !== this) return;
    stopHandsFree("interrupted", error.message);
    showError(error instanceof Problem ? error : new Problem($("hands-free"), error.message));
  }

  sendFields() {
    try {
      this.connection.update((this.#fields = readFields()));
    } catch (error) {
      showError(error);
    }
  }

  #runOf = (speech) => {
    if (speech.run) return speech.run;
    // An earlier question whose answer has not begun gets none of its own.
    const answering = [...this.#answers.values()].filter(({ isDone }) => !isDone).map((answer) => answer.speech);
    for (const other of this.#speeches.values()) if (!answering.includes(other)) end(other.run, "cancelled");
    const { audioInput: input, chat } = pipeline;
    const form = { ...this.#fields, prompt: "", files: input ? [{ file: speech.file, input, kind: "$audio" }] : [] };
    speech.run = newRun({ form, body: requestBody(form, chat ? history() : []), chat: chatId() });
    addRun(Object.assign(speech.run, { handsFree: true, seed: form.seed }));
    return speech.run;
  };

  #answerWith = (itemId) => [...this.#answers.values()].find((answer) => answer.itemId === itemId);

  #interrupt() {
    const answer = [...this.#answers.values()].at(-1);
    const played = answer?.interrupt() ?? null;
    if (played === null) return;
    this.connection.send("conversation.item.truncate", { item_id: answer.itemId, content_index: 0, audio_end_ms: played });
    this.connection.send("conversation.item.retrieve", { item_id: answer.itemId });
  }

  #handlers = {
    "session.created": () => setText($("turn"), "Listening. Speak at any time."),
    "input_audio_buffer.speech_started": ({ item_id, audio_start_ms }) => {
      this.#interrupt();
      this.#speeches.set(item_id, { start: audio_start_ms });
      this.connection.isInSpeech = true;
      setText($("turn"), "Hearing you…");
    },
    "input_audio_buffer.speech_stopped": ({ item_id, audio_end_ms }) => {
      const speech = this.#speeches.get(item_id);
      speech.file = this.connection.recording(speech.start, audio_end_ms);
      this.connection.isInSpeech = false;
      setText($("turn"), "Listening. Speak at any time.");
    },
    "conversation.item.input_audio_transcription.completed": ({ item_id, transcript }) => {
      const speech = this.#speeches.get(item_id);
      if (!speech || !transcript.trim()) return this.#speeches.delete(item_id);
      const run = this.#runOf(speech);
      const stage = Object.assign(workingStage(run, "transcriptions"), { state: "done" });
      itemOf(stage, 0).text = transcript;
      changed(run);
      if (!pipeline.chat) end(run, "done");
    },
    "conversation.item.input_audio_transcription.failed": ({ error }) => showError(new Refusal(error)),
    "response.created": ({ response }) => {
      const speech = [...this.#speeches.values()].findLast(({ file }) => file);
      if (speech) this.#answers.set(response.id, new Answer(speech, this.#runOf));
    },
    "response.output_audio.delta": (event) => this.#answers.get(event.response_id)?.play(event),
    "response.output_audio_transcript.delta": (event) => this.#answers.get(event.response_id)?.write(event),
    "response.output_text.delta": (event) => this.#answers.get(event.response_id)?.write(event),
    "response.done": (event) => this.#answers.get(event.response.id)?.finish(event),
    "conversation.item.retrieved": ({ item }) => {
      this.#answerWith(item.id)?.rewrite(item.content.map((part) => part.transcript ?? part.text ?? "").join(""));
    },
    error: ({ error }) => showError(new Refusal(error)),
  };

  close(status, error) {
    this.connection.close();
    for (const answer of this.#answers.values()) if (!answer.isDone) answer.keepSound();
    for (const { run } of this.#speeches.values()) end(run, status, error);
  }
}

function showMode() {
  $("hands-free").ariaPressed = isHandsFree();
  $("hands-free").textContent = isHandsFree() ? "End hands-free" : "Hands-free";
  $("listening").hidden = !isHandsFree();
  $("turn").textContent = "Connecting…";
  notify("hands-free", "");
  stopSound();
}

export function startHandsFree() {
  if (session) return;
  clearProblems();
  session = new Session();
  showMode();
  session.open();
}

/** End the session, if there is one. `status` and `error` go to the turn that is not over yet. */
export function stopHandsFree(status = "cancelled", error = "") {
  if (!session) return;
  session.close(status, error);
  session = null;
  showMode();
}

document.addEventListener("change", ({ target }) => target.form === $("request") && session?.sendFields());
