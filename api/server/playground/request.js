// Makes the body of a request to /v1/generate from what the form held.

import { asksForPreviews } from "./form.js";
import { modelField } from "./models.js";
import { pipeline } from "./pipeline.js";
import { PREVIEWS } from "./record.js";
import { takes, takesList } from "./schemas.js";

/** `history` has a chat's earlier messages. The model drops the oldest, with a warning, once they outgrow its context. */
export function requestBody(form, history = []) {
  const inputs = { ...form.inputs };
  const params = structuredClone(form.params);
  if (form.prompt) inputs[pipeline.promptInput] = form.prompt;
  for (const [name, some] of Map.groupBy(form.files, ({ input }) => input)) {
    const values = some.map(({ kind, file }) => ({ [kind]: file }));
    const schema = pipeline.inputs[name];
    const listed = takesList(schema, some[0].kind) && !takes(schema, some[0].kind);
    inputs[name] = values.length > 1 || listed ? values : values[0];
  }
  for (const { name, parameters } of pipeline.stages.filter(asksForPreviews)) {
    const steps = params[name]?.num_inference_steps ?? parameters.num_inference_steps?.default ?? 30;
    params[name] = { preview_every: Math.max(1, Math.ceil(steps / PREVIEWS)), ...params[name] };
  }
  if (history.length) {
    const [owner, name] = pipeline.chat.history.split(".");
    (owner === "request" ? inputs : (params[owner] ??= {}))[name] = history;
    const { stage } = pipeline.chat;
    const canFit = "fit_history" in pipeline.stages.find((each) => each.name === stage).parameters;
    if (canFit) params[stage] = { ...params[stage], fit_history: true };
  }
  return { ...modelField(), inputs, params, seed: form.seed };
}

/** Ask for a stream, with the events of the stages that hear, answer, speak or are called, even if those are not outputs. */
export function streamed(body) {
  const routes = ["transcriptions", "speech", ...(pipeline.chat ? ["chat"] : [])];
  const needed = [...routes.map((route) => pipeline.answers[route]?.[0]), ...pipeline.stages.flatMap(({ calls }) => calls)];
  const watch = pipeline.stages.filter(({ name, output }) => !output && needed.includes(name)).map(({ name }) => name);
  return { ...body, stream: true, ...(watch.length && { watch }) };
}
