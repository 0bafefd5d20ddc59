// Small functions for building and reading the page, and the table of stages that all files share.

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

export const next = (target, type) => new Promise((go) => target.addEventListener(type, go, { once: true }));

export const stages = new Map(); // By name: each stage's description, elements and form.
