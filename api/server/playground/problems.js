// Shows an error beside the control that it concerns, until that control changes.

import { $, el, reveal } from "./dom.js";

const shown = new Map(); // From a control to its message.
let count = 0;

// Servers' messages use the names of Python's and JSON's types.
const PLAIN_WORDS = [
  [/`(\w+) \| null`/g, "`$1`"],
  [/`int`|\b(an )?integer\b/g, "a whole number"],
  [/`float`|(?<=expected |or )number\b/g, "a number"],
  [/`str`|(?<=expected |or )string\b/g, "text"],
  [/`bool`|(?<=expected |or )boolean\b/g, "true or false"],
  [/`array`|(?<=expected |or )array\b/g, "a JSON list"],
  [/`object`|(?<=expected |or )object\b/g, "a JSON object"],
  [/\{"\$(image|audio|bytes|array)": URL\}/g, "a file"],
  [/ >= /g, " of at least "],
  [/ <= /g, " of at most "],
  [/ > /g, " above "],
  [/ < /g, " below "],
];

/** Write one of the server's messages as a sentence. */
export function sentence(message) {
  const isAboutTypes = /^expected /i.test(message);
  const text = isAboutTypes ? PLAIN_WORDS.reduce((plain, rule) => plain.replace(...rule), message) : message;
  return text.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()).replace(/(?<![.!?…])$/, ".");
}

/** An error that the page found itself, with the control to show it beside. */
export class Problem extends Error {
  constructor(control, message) {
    super(message);
    this.control = control;
  }
}

export function showProblem(control, text) {
  clearProblem(control);
  const message = el("p", { id: `problem-${++count}`, className: "problem", role: "alert" }, text);
  shown.set(control, message);
  control.closest(".field").append(message);
  control.setAttribute("aria-describedby", message.id);
  if (control.matches("input, select, textarea")) control.ariaInvalid = "true";
  reveal(control);
  message.scrollIntoView({ block: "nearest" });
}

export function clearProblem(control) {
  shown.get(control)?.remove();
  shown.delete(control);
  control.removeAttribute("aria-describedby");
  control.ariaInvalid = null;
}

export const clearProblems = () => [...shown.keys()].forEach(clearProblem);

// An error beside the Run button names no field, so a change to any of them may have put it right.
document.addEventListener("input", ({ target }) => {
  if (target.form === $("request")) [target, $("run")].forEach(clearProblem);
});
