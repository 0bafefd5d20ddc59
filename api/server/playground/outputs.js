// Shows what each stage makes, as it arrives.

import { div, el, isObject, next, small } from "./dom.js";

export const PREVIEWS = 8; // The previews that a run asks for, and keeps beside its picture.
const CHUNKS = 50; // Only this many of a generator's latest chunks are shown.
const unwritten = new Set(); // The items with text that is not on the page yet.

const MEDIA = {
  $image: (src, name) => el("img", { src, alt: `Picture from ${name}` }),
  $audio: (src, name) => el("audio", { src, controls: true, ariaLabel: `Sound from ${name}` }),
  $video: (src, name) => el("video", { src, controls: true, loop: true, ariaLabel: `Video from ${name}` }),
  $bytes: (href, name) => el("a", { href, download: name }, "Download file"),
  $array: (href, name) => el("a", { href, download: `${name}.npy` }, "Download array"),
};

/** A model may write {"$image": "https://…"}. That stays JSON: only data: URLs are loaded. */
const mediaKind = (value) => isObject(value) && Object.keys(MEDIA).find(
  (kind) => typeof value[kind] === "string" && value[kind].startsWith("data:"),
);
const onlyMedia = (value) => (Array.isArray(value) ? value.length && value.every(onlyMedia) : mediaKind(value));

/** Return elements for any value: its media at any depth, then the rest as JSON. */
function rendered(value, name) {
  if (typeof value === "string") return [div("text", value)];
  const found = [];
  const json = JSON.stringify(value, (_, part) => {
    const kind = mediaKind(part);
    if (!kind) return part;
    found.push(MEDIA[kind](part[kind], name));
    return `<${kind.slice(1)}${part.shape ? ` [${part.shape}]` : ""}>`;
  }, 2);
  return onlyMedia(value) ? found : [...found, el("pre", { tabIndex: 0 }, json)];
}

/** What one stage, or one item of a stage with `each`, has made so far. */
class Item {
  constructor(name) {
    this.name = name;
    this.text = div("text");
    this.media = div("media");
    this.steps = div("steps");
    this.element = div("item", div("scroll", this.text), this.media);
    this.unwritten = "";
  }

  write(text) {
    this.unwritten += text;
    unwritten.add(this);
  }

  /** Show new text, once a frame. A long text is split into blocks, so that only the last is laid out again. */
  flush() {
    if (!this.unwritten) return;
    const block = this.text.lastChild ?? this.text.appendChild(div(""));
    const { length } = block.textContent;
    const after = (mark, least) => (length > least ? this.unwritten.lastIndexOf(mark) + 1 : 0);
    const cut = after("\n", 2000) || after(" ", 10000);
    block.append(cut ? this.unwritten.slice(0, cut) : this.unwritten);
    block.normalize();
    if (cut) this.text.append(div("", this.unwritten.slice(cut)));
    this.unwritten = "";
  }

  chunk(value) {
    this.media.append(...rendered(value, this.name));
    while (this.media.childElementCount > CHUNKS) this.media.firstChild.remove();
  }

  preview(images, step, keep) {
    const pictures = rendered(images, this.name);
    if (keep && pictures[0] instanceof HTMLImageElement) {
      const copy = el("img", { src: pictures[0].src, alt: `Preview after step ${step}` });
      this.steps.append(el("figure", {}, copy, small("", `step ${step}`)));
      if (this.steps.childElementCount > PREVIEWS) this.steps.firstChild.remove();
    }
    this.show(pictures);
  }

  show(elements) {
    const old = [...this.media.children];
    // An image that gets a new source shows the old one meanwhile. A new image would flicker.
    const kept = elements.map((fresh, index) => (
      fresh.tagName === "IMG" && old[index]?.tagName === "IMG" ? Object.assign(old[index], { src: fresh.src }) : fresh
    ));
    this.media.replaceChildren(...kept, ...(this.steps.firstChild ? [this.steps] : []));
  }

  finish(output) {
    if (this.finished) return; // Its own event has finished it, and its sound may be playing.
    this.finished = true;
    this.flush();
    const fields = Object.entries(output).filter(([, value]) => value?.length !== 0);
    const named = (...names) => fields.filter(([name]) => names.includes(name));
    // A task's output has its `value` as well as the fields that were picked from that.
    const picked = named("text", "label", "images", "video", "audio");
    const main = picked.length ? picked : named("value");
    const rest = fields.filter((field) => !main.includes(field));
    // The value of a function that yields texts is the list of those, which are here already.
    const streamed = this.text.textContent;
    const values = main.map(([, value]) => (streamed && Array.isArray(value) && value.join("") === streamed ? streamed : value));
    const text = values.filter((value) => typeof value === "string").join("\n");
    if (text && text !== streamed) this.text.replaceChildren(text);
    this.show(values.filter((value) => typeof value !== "string").flatMap((value) => rendered(value, this.name)));
    if (!rest.length) return;
    const details = el("details", {}, el("summary", {}, "details"));
    next(details, "toggle").then(() => details.append(...rendered(Object.fromEntries(rest), this.name)));
    this.element.append(details);
  }
}

export function itemOf(stage, index) {
  index ??= 0;
  while (stage.items.length <= index) {
    stage.items.push(new Item(stage.name));
    stage.shown.lastChild.append(stage.items.at(-1).element);
  }
  stage.shown.hidden = false;
  return stage.items[index];
}

export function flushTexts() {
  for (const item of unwritten) item.flush();
  unwritten.clear();
}
