// Calls the server, reads its event streams, and asks for the API key.

import { $, next } from "./dom.js";

/** Call the server. URLs are relative, so that the page works under a proxy's prefix. */
export async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (sessionStorage.apiKey) headers.Authorization = `Bearer ${sessionStorage.apiKey}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's errors are not JSON.
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = read.value.split("\n"); // `rest` is not split again: a video is one line over many reads.
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}

export async function askForKey() {
  $("connection").textContent = sessionStorage.apiKey ? "That API key was refused." : "";
  $("login").hidden = false;
  $("key").select();
  (await next($("login"), "submit")).preventDefault();
  sessionStorage.apiKey = $("key").value;
  $("login").hidden = true;
}
