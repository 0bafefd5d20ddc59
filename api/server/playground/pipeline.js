// The pipeline that the server runs now, as /v1/pipeline describes it.

import { choices, fits, typed } from "./schemas.js";

export let pipeline = null;

/** Keep the description, with the inputs that the text box and the microphone fill. */
export function setPipeline(description) {
  const { inputs } = description;
  const names = Object.keys(typed(inputs));
  const isText = (name) => choices(inputs[name]).some((each) => each.type === "string");
  pipeline = {
    ...description,
    promptInput: names.includes("prompt") ? "prompt" : names.find(isText),
    audioInput: Object.keys(inputs).find((name) => fits(inputs[name], "$audio")),
  };
}
