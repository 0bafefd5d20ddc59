// Calls the server, reads its event streams, opens its WebSocket, and asks for the API key.

import { $, next } from "./dom.js";
import { toBase64 } from "./files.js";

/** An error that the server reported. `param` names the field at fault, if there is one. */
export class Refusal extends Error {
  constructor({ message, param, code }, status) {
    super(message);
    Object.assign(this, { param, code, status });
  }
}

/** The server could not be reached, or its answer broke off. */
export class Unreachable extends Error {}

/** Call the server. URLs are relative, so that the page works under a proxy's prefix. */
export async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (sessionStorage.apiKey) headers.Authorization = `Bearer ${sessionStorage.apiKey}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Unreachable("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's errors are not JSON.
  throw new Refusal({ message: `The server answered ${response.status}.`, ...body?.error }, response.status);
}

/** Yield a stream's events, up to its result. An error event is thrown, and so is an early end. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read().catch(() => ({ done: true }))).done; ) {
    const lines = read.value.split("\n"); // `rest` is not split again: a video is one line over many reads.
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const event = JSON.parse(line.slice(5));
      if (event.type === "error") throw new Refusal(event.error);
      yield event;
      if (event.type === "result") return;
    }
  }
  throw new Unreachable("The connection to the server was lost before the run ended.");
}

/** A browser cannot set a WebSocket's headers, so the key goes in a subprotocol. */
export function openSocket(path) {
  const url = new URL(path, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  const key = toBase64(new TextEncoder().encode(sessionStorage.apiKey ?? ""));
  const urlSafe = key.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  return new WebSocket(url, key ? ["realtime", `base64url-api-key.${urlSafe}`] : ["realtime"]);
}

export async function askForKey() {
  $("connection").textContent = sessionStorage.apiKey ? "That API key was refused." : "";
  $("login").hidden = false;
  $("key").select();
  (await next($("login"), "submit")).preventDefault();
  sessionStorage.apiKey = $("key").value;
  $("login").hidden = true;
}
