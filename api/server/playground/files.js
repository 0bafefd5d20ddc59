// Converts the files in requests and outputs. The server's {"$image": "data:…"} is {$image: Blob} in the page.

import { cached, el, isObject, next } from "./dom.js";

// The type of a file never comes from its URL, which a model may have written.
const TYPES = {
  $image: ["image/png", "png"],
  $audio: ["audio/wav", "wav"],
  $video: ["video/mp4", "mp4"],
  $array: ["application/octet-stream", "npy"],
  $bytes: ["application/octet-stream", "bin"],
};
const KINDS = Object.keys(TYPES);
const WAV_HEADER = 44;

export const extensionOf = (kind) => TYPES[kind][1];
export const urlOf = cached((blob) => URL.createObjectURL(blob));

/** Return the tag of a value that is a file. The file is null if it is kept elsewhere in its run. */
export const kindOf = (value) => isObject(value) && KINDS.find((kind) => value[kind] instanceof Blob || value[kind] === null);

/** Copy a value, with the parts that `change` returns something for replaced by that. */
export function replaced(value, change) {
  if (!isObject(value) || value instanceof Blob) return value;
  const inner = (part) => replaced(part, change);
  return change(value) ?? (Array.isArray(value)
    ? value.map(inner)
    : Object.fromEntries(Object.entries(value).map(([key, part]) => [key, inner(part)])));
}

/** Return the files of one kind at any depth of a value. */
export function filesIn(value, kind) {
  if (!isObject(value) || value instanceof Blob) return [];
  return value[kind] instanceof Blob ? [value[kind]] : Object.values(value).flatMap((part) => filesIn(part, kind));
}

export function fromBase64(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = letters.charCodeAt(index);
  return bytes;
}

export function toBase64(bytes) {
  let letters = "";
  for (let at = 0; at < bytes.length; at += 8192) letters += String.fromCharCode(...bytes.subarray(at, at + 8192));
  return btoa(letters);
}

/** A model may write {"$image": "https://…"}. That stays JSON: only data: URLs become files. */
export const withBlobs = (value) => replaced(value, (part) => {
  const kind = KINDS.find((each) => typeof part[each] === "string" && /^data:[^,]*;base64,/.test(part[each]));
  try {
    return kind && { ...part, [kind]: new Blob([fromBase64(part[kind].split(",")[1])], { type: TYPES[kind][0] }) };
  } catch {
    return part; // Its base64 is not valid.
  }
});

export async function dataURL(blob) {
  const reader = new FileReader();
  reader.readAsDataURL(blob);
  await next(reader, "loadend");
  if (reader.error) throw new Error(`${blob.name ?? "A file"} cannot be read: ${reader.error.message}`);
  return reader.result;
}

/** Write a value as JSON, with its files as data: URLs. */
export async function toJSON(value, indent) {
  const urls = new Map();
  for (const blob of KINDS.flatMap((kind) => filesIn(value, kind))) urls.set(blob, await dataURL(blob));
  return JSON.stringify(value, (_, part) => urls.get(part) ?? part, indent);
}

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  el("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** Return the WAV file of some pieces of 16-bit samples. */
export function wav(pieces, { rate, channels }) {
  const samples = new Blob(pieces);
  const [u16, u32] = [Uint16Array, Uint32Array].map((type) => (...numbers) => type.from(numbers));
  return new Blob([
    "RIFF", u32(WAV_HEADER - 8 + samples.size), "WAVEfmt ", u32(16), u16(1, channels),
    u32(rate, 2 * rate * channels), u16(2 * channels, 16), "data", u32(samples.size), samples,
  ], { type: "audio/wav" });
}

/** Read a WAV file as the server writes it. Return null for any other file. */
export async function readWav(blob) {
  const data = await blob.arrayBuffer();
  const view = new DataView(data);
  const isPlain = data.byteLength >= WAV_HEADER && new TextDecoder().decode(data.slice(36, 40)) === "data";
  if (!isPlain || view.getUint16(34, true) !== 16) return null;
  const samples = new Int16Array(data, WAV_HEADER, (data.byteLength - WAV_HEADER) >> 1);
  return { rate: view.getUint32(24, true), channels: view.getUint16(22, true), samples };
}

/** Join clips into as few WAV files as their formats allow. */
export function joinClips(clips) {
  const groups = [];
  for (const clip of clips) {
    const first = groups.at(-1)?.[0];
    if (first?.rate === clip.rate && first.channels === clip.channels) groups.at(-1).push(clip);
    else groups.push([clip]);
  }
  return groups.map((group) => wav(group.map((clip) => clip.samples), group[0]));
}

/** Convert samples between -1 and 1 to 16-bit integers. */
export const toPcm = (floats) => Int16Array.from(floats, (sample) => Math.round(32767 * Math.max(-1, Math.min(1, sample))));
