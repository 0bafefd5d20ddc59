// The files of the next request, and the input that each goes to.

import { $, button, cached, clipped, div, el, setChildren } from "./dom.js";
import { urlOf } from "./files.js";
import { fits, isFile, isOpen, takesList } from "./schemas.js";
import { pipeline } from "./pipeline.js";
import { Problem, clearProblem, showProblem } from "./problems.js";
import { get, put } from "./store.js";

export let attached = []; // Each is {file, input, kind}, and is replaced instead of changed.

/** Return the ways to send a file, best first. A browser calls any .webm a video, even a voice recording. */
function kindsOf({ name, type }) {
  if (type.startsWith("audio/") || /\.(webm|ogg|opus|m4a|flac)$/i.test(name)) return ["$audio", "$bytes"];
  if (type.startsWith("video/")) return ["$bytes", "$audio"];
  return type.startsWith("image/") ? ["$image", "$bytes"] : ["$bytes"];
}

/** Return the inputs that can take a file, best first. Inputs of equal `rank` are equally good. */
function placesFor(file) {
  const kinds = kindsOf(file);
  const places = Object.entries(pipeline.inputs).flatMap(([input, schema]) => {
    const rank = kinds.findIndex((kind) => fits(schema, kind));
    if (rank >= 0) return [{ input, kind: kinds[rank], rank }];
    return isOpen(schema) && input !== pipeline.promptInput ? [{ input, kind: kinds[0], rank: kinds.length }] : [];
  });
  return places.sort((a, b) => a.rank - b.rank);
}

const holderOf = (input) => attached.find((each) => each.input === input);
const takesMany = ({ input, kind }) => takesList(pipeline.inputs[input], kind);

/** Add a file. `together` are those that were chosen with it, which make a list in an input of any type. */
function attach(file, together) {
  const places = placesFor(file);
  if (!places.length) throw new Error(`No input of this pipeline takes ${file.name}.`);
  const { input, kind } = places.find((each) => each.rank === places[0].rank && !holderOf(each.input)) ?? places[0];
  const stays = (other) => other.input !== input || takesMany({ input, kind })
    || (isOpen(pipeline.inputs[input]) && together.includes(other.file));
  const gone = attached.filter((other) => !stays(other)).map((other) => other.file.name);
  setAttached([...attached.filter(stays), { file, input, kind }]);
  if (gone.length) $("replaced").textContent = `${file.name} replaced ${gone.join(" and ")}.`;
}

export async function attachAll(list) {
  const together = [];
  const problems = [];
  for (const chosen of [...list]) {
    try {
      // A copy can still be sent and stored after the original has been moved or changed.
      const data = await chosen.arrayBuffer().catch(() => Promise.reject(new Error(`${chosen.name} cannot be read.`)));
      together.push(new File([data], chosen.name, { type: chosen.type }));
      attach(together.at(-1), together);
    } catch (error) {
      problems.push(error.message);
    }
  }
  if (problems.length) showProblem($("pick").hidden ? $("run") : $("pick"), problems.join(" "));
}

/** Send a file to another input. A file that is there already takes the input that became free. */
function move(entry, input) {
  const placed = ({ file }, to) => placesFor(file).filter((each) => each.input === to).map(({ kind }) => ({ file, input: to, kind }));
  const [moved] = placed(entry, input);
  const displaced = takesMany(moved) || isOpen(pipeline.inputs[input]) ? null : holderOf(input);
  setAttached(attached.flatMap((each) => (each === entry ? [moved] : each === displaced ? placed(each, entry.input) : [each])));
  rowOf(moved).select.focus();
}

/** Return a small picture or a player for a file, if it is a picture or a sound. */
export function glimpse({ file, kind }) {
  if (kind === "$image") return [el("img", { src: urlOf(file), alt: file.name })];
  return kind === "$audio" ? [el("audio", { src: urlOf(file), controls: true, ariaLabel: file.name })] : [];
}

const rowOf = cached((entry) => {
  const { file, input } = entry;
  const names = new Set([...placesFor(file).map((each) => each.input), input]);
  const select = el("select", { ariaLabel: `Input for ${file.name}` }, ...[...names].map((name) => new Option(name)));
  select.value = input;
  select.onchange = () => move(entry, select.value);
  const remove = button({ ariaLabel: `Remove ${file.name}`, className: "quiet" }, "×");
  remove.onclick = () => {
    setAttached(attached.filter((each) => each !== entry));
    $("pick").focus();
  };
  return { select, element: div("field", div("attachment", ...glimpse(entry), clipped("span", file.name), select, remove)) };
});

export function setAttached(entries) {
  attached = entries.map((entry) => (attached.includes(entry) ? entry : { ...entry }));
  setChildren($("files"), attached.map((entry) => rowOf(entry).element));
  $("replaced").textContent = "";
  // Each of these may have said that a file was missing, or was in the way.
  for (const control of [$("pick"), $("run"), $("prompt"), ...$("inputs").querySelectorAll("input")]) clearProblem(control);
  put("draft", "files", attached);
}

export async function loadAttachments() {
  attached = (await get("draft", "files")) ?? [];
}

/** Offer the inputs of a new pipeline for the files that are attached. */
export function buildAttachments() {
  const { inputs, promptInput } = pipeline;
  const takesFiles = (name) => isFile(inputs[name]) || isOpen(inputs[name]);
  $("pick").hidden = !Object.keys(inputs).some((name) => name !== promptInput && takesFiles(name));
  setAttached(attached.map((entry) => ({ ...entry })));
}

export const controlOfFile = (input) => holderOf(input) && rowOf(holderOf(input)).select;

/** Refuse a file that was attached for the input of an earlier config. */
export function checkAttachments() {
  const lost = attached.find(({ file, input }) => !placesFor(file).some((each) => each.input === input));
  if (lost) throw new Problem(rowOf(lost).select, `This pipeline has no input ${lost.input} for this file. Move it or remove it.`);
}
