// The pipelines that the server offers, and the one that this tab has chosen. Its name is in the page's address.

import { call } from "./api.js";
import { $, el } from "./dom.js";

export let models = [];
let wanted = new URLSearchParams(location.search).get("model");

/** Return the field that directs a call to the chosen pipeline. A server with only one needs none. */
export function modelField() {
  return models.length > 1 ? { model: models.includes(wanted) ? wanted : models[0] } : {};
}

export function withModel(path, query = {}) {
  const search = `${new URLSearchParams({ ...query, ...modelField() })}`;
  return search ? `${path}?${search}` : path;
}

export async function loadModels() {
  models = (await (await call("v1/models")).json()).data.map(({ id }) => id);
  $("models").replaceChildren(...models.map((name) => el("option", { value: name }, name)));
  $("models").value = modelField().model;
  $("models").hidden = models.length < 2;
  $("model").hidden = models.length > 1;
}

export function chooseModel(name) {
  wanted = $("models").value = name;
  history.replaceState(null, "", `?${new URLSearchParams({ model: name })}`);
}
