// Makes form controls from the JSON Schemas that the server gives.

import { clipped, div, el } from "./dom.js";

export const choices = (schema) => schema.anyOf?.flatMap(choices) ?? (schema.type === "null" ? [] : [schema]);
export const isOpen = (schema) => choices(schema).some((each) => !each.type && !each.enum);
const takesText = (schema) => isOpen(schema) || choices(schema).some((each) => each.type === "string");
export const takes = (schema, kind) => choices(schema).some((each) => each.required?.includes(kind));
export const takesList = (schema, kind) => choices(schema).some((each) => each.items && takes(each.items, kind));
export const fits = (schema, kind) => takes(schema, kind) || takesList(schema, kind);
export const isFile = (schema) => ["$image", "$audio", "$bytes"].some((kind) => fits(schema, kind));
const written = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** Return a control for a schema, and the function that parses its text. */
function control(schema) {
  const kinds = choices(schema);
  const types = new Set(kinds.map((each) => each.type));
  const only = (...allowed) => [...types].every((type) => allowed.includes(type));
  const placeholder = written(schema.default ?? "");
  if (kinds.every((each) => each.enum || each.type === "boolean")) {
    const options = kinds.flatMap((each) => each.enum ?? [true, false]);
    const unset = new Option(placeholder ? `${placeholder} (default)` : "default", "");
    const rest = options.map((value) => new Option(written(value), JSON.stringify(value)));
    return [el("select", {}, unset, ...rest), JSON.parse];
  }
  if (only("integer", "number")) {
    return [el("input", { type: "number", step: only("integer") ? 1 : "any", placeholder }), Number];
  }
  // Where text is allowed, `12` stays text. Only a list, a mapping or a quoted string is parsed.
  const textual = types.has("string") && only("string", "array", "object");
  const parse = (text) => {
    if (only("string") || (textual && !/^[[{"]/.test(text))) return text;
    try {
      return JSON.parse(text);
    } catch {
      return text; // The server names the field if it cannot take text.
    }
  };
  return [el("input", { placeholder: placeholder || (takesText(schema) ? "" : "JSON") }), parse];
}

/** Return a labelled control. Its `read` gives the value, or undefined if that is empty or the default. */
export function field(name, schema) {
  const [input, parse] = control(schema);
  const wide = input.type === "text" || name.length > 20;
  const label = el("label", {}, clipped("small", name), input);
  input.setAttribute("form", "request"); // Enter then runs the request, wherever the field is.
  const read = () => {
    const value = input.value === "" ? undefined : parse(input.value);
    return JSON.stringify(value) === JSON.stringify(schema.default) ? undefined : value;
  };
  return { name, input, read, element: div(wide ? "field wide" : "field", label) };
}

export const typed = (schemas, except = []) => Object.fromEntries(
  Object.entries(schemas).filter(([name, schema]) => !except.includes(name) && !isFile(schema)),
);
