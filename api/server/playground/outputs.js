// Shows what each stage of a run has made so far.

import { button, cached, clipped, div, el, next, refiller, setChildren, setText, small } from "./dom.js";
import { download, extensionOf, kindOf, urlOf } from "./files.js";
import { cutNote, fileStem, isCut } from "./record.js";

const PLAYERS = {
  $image: (src, name) => el("img", { src, alt: `Picture from ${name}` }),
  $audio: (src, name) => el("audio", { src, controls: true, ariaLabel: `Sound from ${name}` }),
  $video: (src, name) => el("video", { src, controls: true, loop: true, ariaLabel: `Video from ${name}` }),
};

/** Return a file's picture or player, with a button that saves it under the run's name. */
export function figure(run, stage, kind, blob) {
  const save = button({ className: "save", ariaLabel: `Save the .${extensionOf(kind)} file from ${stage.name}` });
  save.append(PLAYERS[kind] ? "Save" : `Save .${extensionOf(kind)}`);
  const element = div(`file ${kind.slice(1)}`, PLAYERS[kind]?.(urlOf(blob), stage.name) ?? "", save);
  save.onclick = () => {
    const siblings = [...element.closest(".items").querySelectorAll(`.file.${kind.slice(1)}`)];
    const position = siblings.length > 1 ? [siblings.indexOf(element) + 1] : [];
    download(blob, `${fileStem(run, stage.name, ...position)}.${extensionOf(kind)}`);
  };
  return element;
}

const onlyFiles = (value) => (Array.isArray(value) ? value.length && value.every(onlyFiles) : kindOf(value));

/** Return elements for any value: its files at any depth, then the rest as JSON. */
function rendered(run, stage, value) {
  if (typeof value === "string") return [div("text", value)];
  const found = [];
  const json = JSON.stringify(value, (_, part) => {
    const kind = kindOf(part);
    if (!kind) return part;
    if (part[kind]) found.push(figure(run, stage, kind, part[kind]));
    return `<${kind.slice(1)}${part.shape ? ` [${part.shape}]` : ""}>`;
  }, 2);
  return onlyFiles(value) ? found : [...found, el("pre", { tabIndex: 0 }, json)];
}

/** Split an item's output into the values to show, and the fields that go under "details". */
export function partsOf({ output = {}, text }) {
  const fields = Object.entries(output).filter(([, value]) => value?.length !== 0);
  const named = (...names) => fields.filter(([name]) => names.includes(name));
  // A task's output has its `value` as well as the fields that were picked from that.
  const picked = named("text", "label", "images", "video", "audio");
  const main = picked.length ? picked : named("value");
  // The value of a function that yields texts is the list of those.
  const values = main.map(([, value]) => (text && Array.isArray(value) && value.join("") === text ? text : value));
  return {
    text: values.filter((value) => typeof value === "string").join("\n") || text,
    values: values.filter((value) => typeof value !== "string"),
    rest: fields.filter((field) => !main.includes(field)),
  };
}

/** A text that grows. A long one is split into blocks, so that only the last is laid out again. */
export class GrowingText {
  element = div("text");
  #shown = "";

  set(text) {
    if (text === this.#shown) return;
    if (!text.startsWith(this.#shown)) {
      this.element.replaceChildren();
      this.#shown = "";
    }
    const added = text.slice(this.#shown.length);
    this.#shown = text;
    if (!added) return;
    const block = this.element.lastChild ?? this.element.appendChild(div(""));
    const { length } = block.textContent;
    const after = (mark, least) => (length > least ? added.lastIndexOf(mark) + 1 : 0);
    const cut = after("\n", 2000) || after(" ", 10000);
    block.append(cut ? added.slice(0, cut) : added);
    block.normalize();
    if (cut) this.element.append(div("", added.slice(cut)));
  }
}

/** Shows one stage's output, or that of one item of a stage with `each`. */
class ItemView {
  #text = new GrowingText();
  #media = div("media");
  #steps = div("steps");
  #latest = []; // The pictures of the latest preview.
  #output = null;
  #note = small("cut");
  element = div("item", div("scroll", this.#text.element), this.#media, this.#note);

  constructor(item, run, stage) {
    Object.assign(this, { item, run, stage });
    this.chunk = cached(({ value }) => rendered(run, stage, value));
    this.step = cached(({ step, images }) => (
      el("figure", {}, el("img", { src: urlOf(images[0].$image), alt: `Preview after step ${step}` }), small("", `step ${step}`))
    ));
  }

  update() {
    const { item, stage } = this;
    if (item.output === this.#output) return;
    setText(this.#note, isCut(item) ? cutNote(stage) : "");
    const previews = item.previews.filter(({ images }) => images[0]?.$image instanceof Blob);
    setChildren(this.#steps, stage.each ? [] : previews.map((preview) => this.step(preview)));
    const steps = this.#steps.firstChild ? [this.#steps] : [];
    if (item.output) return this.#finish(steps);
    this.#text.set(item.text);
    // An image that gets a new source shows the old one meanwhile. A new image would flicker.
    const images = previews.at(-1)?.images.filter((image) => image?.$image instanceof Blob) ?? [];
    this.#latest = images.map(({ $image }, index) => {
      const image = this.#latest[index] ?? el("img", { alt: `Unfinished picture from ${stage.name}` });
      if (image.src !== urlOf($image)) image.src = urlOf($image);
      return image;
    });
    setChildren(this.#media, [...item.chunks.flatMap((chunk) => this.chunk(chunk)), ...this.#latest, ...steps]);
  }

  #finish(steps) {
    const { item, run, stage } = this;
    const { text, values, rest } = partsOf(item);
    this.#output = item.output;
    this.#text.set(text);
    setChildren(this.#media, [...values.flatMap((value) => rendered(run, stage, value)), ...steps]);
    if (!rest.length) return;
    const details = el("details", {}, el("summary", {}, "details"));
    next(details, "toggle").then(() => details.append(...rendered(run, stage, Object.fromEntries(rest))));
    this.element.append(details);
  }
}

function stageView(stage, run) {
  const items = div(stage.each ? "items each" : "items");
  const sounds = div("media");
  const showSounds = refiller(sounds, (blobs) => blobs.map((blob) => figure(run, stage, "$audio", blob)));
  const itemView = cached((item) => new ItemView(item, run, stage));
  const element = div("output", clipped("h3", stage.name), items);
  Object.assign(element, { role: "group", ariaLabel: `Output of ${stage.name}` });
  return () => {
    const views = stage.items.map((item) => itemView(item));
    views.forEach((view) => view.update());
    showSounds(stage.sounds);
    const filled = views.map((view) => view.element).filter((item) => item.querySelector(".text > *, .media > *, details"));
    setChildren(items, [...filled, ...(stage.sounds.length ? [sounds] : [])]);
    return items.firstChild ? [element] : [];
  };
}

/** Return the element that shows a run's outputs, and the function that brings it up to date. */
export function outputsView(run) {
  const element = div("outputs");
  const updater = cached((stage) => stageView(stage, run));
  return { element, update: () => setChildren(element, run.stages.flatMap((stage) => updater(stage)())) };
}
