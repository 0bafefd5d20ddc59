// The request's side of the page: inputs, files and parameters, and the body that they make.

import { $, clipped, div, el, next, small, stages } from "./dom.js";
import { choices, fits, form, isFile, isOpen, takes, takesList, typed } from "./forms.js";
import { PREVIEWS } from "./outputs.js";

const COMMON = [
  "max_tokens", "temperature", "num_inference_steps", "guidance_scale", "width", "height",
  "num_frames", "n", "preview_every", "negative_prompt", "language",
];

let inputs = {}; // The schema of each input, by name.
let promptName; // The input that the large text box fills.
let readInputs; // Returns the values of the other typed inputs.
const files = new Map(); // From a row of the file list to {kind, url, select}.

export function buildInputs(schemas) {
  inputs = schemas;
  const names = Object.keys(typed(inputs));
  const isText = (name) => choices(inputs[name]).some((each) => each.type === "string");
  promptName = names.includes("prompt") ? "prompt" : names.find(isText);
  Object.assign($("prompt"), { hidden: !promptName, ariaLabel: promptName, placeholder: `Type the ${promptName}` });
  $("pick").hidden = !Object.keys(inputs).some((name) => name !== promptName && (isFile(inputs[name]) || isOpen(inputs[name])));
  const [labels, read] = form(typed(inputs, [promptName]));
  readInputs = read;
  $("inputs").append(...labels.values());
}

export function buildParameters(stage) {
  // A first stage may take the request's inputs by their names. Those have their fields already.
  const [labels, read] = form(typed(stage.parameters, stage.after.length ? [] : Object.keys(inputs)));
  stage.read = read;
  if (!labels.size) return;
  const names = [...labels.keys()];
  const common = names.length <= 6 ? names : COMMON.filter((name) => labels.has(name));
  const rest = names.filter((name) => !common.includes(name));
  const grid = (some) => div("fields", ...some.map((name) => labels.get(name)));
  const title = el("summary", { className: "name" }, stage.name, " ", small("", stage.type));
  const box = el("details", { open: true, ariaLabel: stage.name }, title, grid(common));
  if (rest.length) box.append(el("details", {}, el("summary", {}, `${rest.length} more`), grid(rest)));
  $("parameters").append(box);
  stage.previews = "preview_every" in stage.parameters && !stage.parameters.preview_every.default;
  if (stage.previews) labels.get("preview_every").control.placeholder = "auto";
}

function parametersOf(stage) {
  const given = stage.read();
  if (!stage.previews) return given;
  const steps = given.num_inference_steps ?? stage.parameters.num_inference_steps?.default ?? 30;
  return { preview_every: Math.max(1, Math.ceil(steps / PREVIEWS)), ...given };
}

// Files

const kindOf = (file) => ({ image: "$image", audio: "$audio" })[file.type.split("/")[0]] ?? "$bytes";

async function dataURL(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await next(reader, "loadend");
  if (reader.error) throw new Error(`${file.name} cannot be read: ${reader.error.message}`);
  return reader.result;
}

async function attach(file) {
  const kind = kindOf(file);
  const all = Object.keys(inputs);
  const fitting = all.filter((name) => fits(inputs[name], kind));
  const open = all.filter((name) => isOpen(inputs[name]) && !fitting.includes(name) && name !== promptName);
  const names = [...fitting, ...open];
  if (!names.length) throw new Error(`No input of this pipeline takes ${file.name}.`);
  const url = await dataURL(file);
  const used = [...files.values()].map(({ select }) => select.value);
  const select = el("select", { ariaLabel: `Input for ${file.name}` }, ...names.map((name) => new Option(name)));
  select.value = (fitting.length ? fitting : open).find((name) => !used.includes(name)) ?? names[0];
  const remove = el("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "×");
  const row = div("row", clipped("span", file.name), select, remove);
  if (kind === "$image") row.prepend(el("img", { src: url, alt: "" }));
  remove.onclick = () => {
    files.delete(row);
    row.remove();
  };
  files.set(row, { kind, url, select });
  $("files").append(row);
}

export async function attachAll(list) {
  $("error").textContent = "";
  for (const file of [...list]) await attach(file).catch((error) => ($("error").textContent = error.message));
}

export function requestBody() {
  const given = readInputs();
  if (promptName && $("prompt").value) given[promptName] = $("prompt").value;
  for (const [name, some] of Map.groupBy(files.values(), ({ select }) => select.value)) {
    const values = some.map(({ kind, url }) => ({ [kind]: url }));
    const listed = takesList(inputs[name], some[0].kind) && !takes(inputs[name], some[0].kind);
    given[name] = values.length > 1 || listed ? values : values[0];
  }
  const params = [...stages.values()].map((stage) => [stage.name, parametersOf(stage)]);
  return {
    inputs: given,
    params: Object.fromEntries(params.filter(([, values]) => Object.keys(values).length)),
    seed: $("seed").value ? Number($("seed").value) : undefined,
    stream: true,
  };
}
