// Small functions for building and reading the page.

export const $ = (id) => document.getElementById(id);
export const duration = (s) => (s < 1 ? `${(s * 1000).toFixed(s < 0.01 ? 1 : 0)} ms` : `${s.toFixed(2)} s`);
export const percent = (share) => `${100 * share}%`;
export const isObject = (value) => typeof value === "object" && value !== null;

/** Strings become text nodes: nothing on this page is ever parsed as HTML. */
export function el(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
export const div = (className, ...children) => el("div", { className }, ...children);
export const small = (className, ...children) => el("small", { className }, ...children);
export const clipped = (tag, text) => el(tag, { className: "clip", title: text }, text);
export const button = (properties, ...children) => el("button", { type: "button", ...properties }, ...children);

/** Open the boxes that hide an element. */
export function reveal(element) {
  for (let box = element; (box = box.parentElement.closest("details")); ) box.open = true;
}

export const next = (target, type) => new Promise((go) => target.addEventListener(type, go, { once: true }));

/** Change a text only if it differs, so that a selection stays and a screen reader does not repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Give a parent these children. Those that it has already are not moved, so they keep their focus and go on playing. */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

/** Return a function that makes an element once for each key, and returns the same one afterwards. */
export function cached(make) {
  const made = new WeakMap();
  return (key, ...rest) => made.get(key) ?? made.set(key, make(key, ...rest)).get(key);
}

/** Return a function that fills `parent` by calling `make`, unless its arguments are the same as last time. */
export function refiller(parent, make) {
  let last;
  return (...values) => {
    if (last?.length === values.length && values.every((value, index) => value === last[index])) return;
    last = values;
    parent.replaceChildren(...make(...values));
  };
}

/** Show a message at the top of the page until it is dismissed. It replaces the last one on its topic. */
export function notify(topic, text) {
  const id = `notice-${topic}`;
  $(id)?.remove();
  const dismiss = button({ className: "quiet", ariaLabel: "Dismiss", onclick: () => $(id).remove() }, "×");
  if (text) $("notices").append(el("div", { id, className: "warning row" }, el("span", {}, text), dismiss));
}
