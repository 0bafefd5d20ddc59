// The request's form. What is typed in it is a draft, which outlasts a reload and a change of config.

import { Refusal } from "./api.js";
import { attached, buildAttachments, checkAttachments, controlOfFile, loadAttachments, setAttached } from "./attachments.js";
import { $, div, el, reveal, small } from "./dom.js";
import { field, typed } from "./schemas.js";
import { pipeline } from "./pipeline.js";
import { Problem, clearProblems, sentence, showProblem } from "./problems.js";
import { get, put } from "./store.js";

const COMMON = [
  "max_tokens", "temperature", "num_inference_steps", "guidance_scale", "width", "height",
  "num_frames", "n", "preview_every", "negative_prompt", "language",
];
const SET_BY_CHAT = ["history", "messages", "fit_history"];

// `texts` is by key, such as `writer.max_tokens`. It also has those of fields that this config lacks.
let draft = { prompt: "", texts: {} };
const fields = new Map(); // By key. The `owner` of each is a stage, "request" for an input, or null for the seed.

export async function loadDraft() {
  draft = (await get("draft", "form")) ?? draft;
  await loadAttachments();
}

function keepDraft() {
  draft.prompt = $("prompt").value;
  for (const [key, { input }] of fields) draft.texts[key] = input.value;
  put("draft", "form", draft);
}

document.addEventListener("input", ({ target }) => target.form === $("request") && keepDraft());

function showDraft() {
  $("prompt").value = draft.prompt;
  for (const [key, { input }] of fields) {
    input.value = draft.texts[key] ?? "";
    if (input.selectedIndex < 0) input.value = ""; // The draft's choice is not among this config's.
    if (input.value) reveal(input);
  }
}

/** Make the fields of one owner, and return their elements by name. */
function addFields(owner, schemas, except = []) {
  const isChats = pipeline.chat && ["request", pipeline.chat.stage].includes(owner);
  const offered = Object.entries(typed(schemas, [...except, ...(isChats ? SET_BY_CHAT : [])]));
  return new Map(offered.map(([name, schema]) => {
    const made = { owner, ...field(name, schema) };
    fields.set(owner ? `${owner}.${name}` : name, made);
    return [name, made.element];
  }));
}

export const asksForPreviews = ({ parameters }) => "preview_every" in parameters && !parameters.preview_every.default;

function stageFields(stage) {
  // A first stage may take the request's inputs by their names. Those have their fields already.
  const elements = addFields(stage.name, stage.parameters, stage.after.length ? [] : Object.keys(pipeline.inputs));
  if (!elements.size) return [];
  const names = [...elements.keys()];
  const common = names.length <= 6 ? names : COMMON.filter((name) => elements.has(name));
  const rest = names.filter((name) => !common.includes(name));
  const grid = (some) => div("fields", ...some.map((name) => elements.get(name)));
  const title = el("summary", { className: "name" }, stage.name, " ", small("", stage.type.split(":").pop()));
  // In a chat, a speech recognizer's many parameters would push the language model's out of view.
  const open = !pipeline.chat || stage.name !== pipeline.answers.transcriptions?.[0];
  const box = el("details", { open, ariaLabel: stage.name }, title, grid(common));
  if (rest.length) box.append(el("details", {}, el("summary", {}, `${rest.length} more`), grid(rest)));
  if (asksForPreviews(stage)) fields.get(`${stage.name}.preview_every`).input.placeholder = "auto";
  return [box];
}

export function buildForm() {
  const { promptInput, chat } = pipeline;
  clearProblems();
  fields.clear();
  const placeholder = chat ? "Type a message" : `Type the ${promptInput}`;
  Object.assign($("prompt"), { hidden: !promptInput, ariaLabel: promptInput, placeholder, rows: chat ? 2 : 3 });
  $("inputs").replaceChildren(...addFields("request", pipeline.inputs, [promptInput]).values());
  $("seed").replaceChildren(...addFields(null, { seed: { type: "integer" } }).values());
  Object.assign(fields.get("seed").input, { min: 0, max: Number.MAX_SAFE_INTEGER, placeholder: "random" });
  $("parameters").replaceChildren(...pipeline.stages.flatMap(stageFields));
  buildAttachments();
  showDraft();
}

export function setQuestion({ prompt, files }) {
  $("prompt").value = prompt;
  keepDraft();
  setAttached(files);
}

/** Replace all that the form holds with what it held for a run. */
export function fillForm(form) {
  draft.texts = { ...form.texts };
  showDraft();
  setQuestion(form);
}

export const hasQuestion = () => Boolean($("prompt").value.trim() || attached.length);

function checkNumber(input) {
  const { badInput, stepMismatch, rangeUnderflow, rangeOverflow } = input.validity;
  if (badInput || stepMismatch) throw new Problem(input, input.step === "1" ? "Enter a whole number." : "Enter a number.");
  if (rangeUnderflow || rangeOverflow) throw new Problem(input, `Enter a number from ${input.min} to ${input.max}.`);
}

/** Return the fields that were changed: their `texts` as typed, and the `inputs`, `params` and `seed` that those mean. */
export function readFields() {
  const found = { texts: {}, inputs: {}, params: {} };
  for (const [key, { owner, name, input, read }] of fields) {
    checkNumber(input);
    const value = read();
    if (value === undefined) continue;
    found.texts[key] = input.value;
    const values = owner === "request" ? found.inputs : owner ? (found.params[owner] ??= {}) : found;
    values[name] = value;
  }
  return found;
}

const controlOfInput = (name) => (
  name === pipeline.promptInput ? $("prompt") : controlOfFile(name) ?? fields.get(`request.${name}`)?.input
);

/** Return all that the form holds. Throws a Problem if the pipeline would not read some of what was typed. */
export function readForm() {
  checkAttachments();
  const form = { ...readFields(), prompt: pipeline.promptInput ? $("prompt").value : "", files: attached };
  for (const name of [...Object.keys(form.inputs), ...(form.prompt ? [pipeline.promptInput] : [])]) {
    const rival = attached.find(({ input }) => input === name || pipeline.replaced_by[name]?.includes(input));
    const control = fields.get(`request.${name}`)?.input ?? $("prompt");
    const remedy = "Remove the file or clear the text.";
    if (rival) throw new Problem(control, `The pipeline would read ${rival.file.name} instead of this text. ${remedy}`);
  }
  return form;
}

/** Return the control that one of the server's errors concerns, and what to say beside it. */
function locate({ message, param, code }) {
  if (code === "context_length_exceeded" && pipeline.promptInput) {
    const remedy = pipeline.chat ? "Shorten the message, or start a new chat." : "Shorten the text.";
    return [$("prompt"), `${sentence(message.replace(/^stage '.*?': /, ""))} ${remedy}`];
  }
  const [, stage, rest] = message.match(/^(?:item \d+: )?(?:stage '(.*?)': )?(.*)$/s);
  const missing = rest.match(/^missing '(\w+)'/)?.[1];
  if (missing) {
    const control = controlOfInput(missing) ?? fields.get(`${stage}.${missing}`)?.input;
    if (control) return [control, `The pipeline needs a value for ${missing}.`];
    if (missing in pipeline.inputs && !$("pick").hidden) return [$("pick"), `The pipeline needs a file for ${missing}.`];
  }
  const [, path = param ?? "", detail = rest] = rest.match(/^([\w.-]+)(?:\[\S*)?: (.*)$/s) ?? [];
  const [name, owner = stage] = path.split(".").reverse();
  const named = [...fields.values()].filter((each) => each.name === name && each.input.value);
  const own = named.filter((each) => each.owner === owner);
  const [only, other] = own.length ? own : named;
  const control = only && !other ? only.input : name && controlOfInput(name);
  return control ? [control, sentence(detail)] : [$("run"), sentence(message)];
}

/** Show any error beside the field that it concerns, or else beside the Run button. Return that control. */
export function showError(error) {
  const [control, text] = error instanceof Refusal ? locate(error) : [error.control ?? $("run"), error.message];
  showProblem(control, text);
  return control;
}
