// A connection to /v1/realtime: sends the microphone, the history and the parameters, and passes on the server's events.

import { Unreachable, openSocket } from "./api.js";
import { dataURL, toBase64, toPcm, wav } from "./files.js";
import { closeMicrophone, openMicrophone } from "./microphone.js";
import { withModel } from "./models.js";

export const FORMAT = { rate: 24000, channels: 1 };
const KEPT_S = 30; // The server may report that speech has begun this long after it did.
const MAX_UNSENT_BYTES = 2e6; // About 30 s of sound.
// A browser does not tell a page why a WebSocket was refused.
const NOT_OPENED = "Hands-free mode cannot connect. The server may be down or have too many sessions, or a proxy may block WebSockets.";

const encoded = (samples) => toBase64(new Uint8Array(samples.buffer));

/** Convert a part of one of the history's messages to the Realtime API's form. */
async function contentOf(part, role) {
  if (part.type === "text") return { type: role === "user" ? "input_text" : "output_text", text: part.text };
  if (part.type === "video") throw new Error("Hands-free mode cannot go on with a chat that has a video. Start a new chat.");
  const [file] = Object.values(part[part.type]);
  if (part.type === "image") return { type: "input_image", image_url: await dataURL(file) };
  const sound = await new OfflineAudioContext(1, 1, FORMAT.rate).decodeAudioData(await file.arrayBuffer());
  return { type: "input_audio", audio: encoded(toPcm(sound.getChannelData(0))) };
}

/** `onEvent` gets the server's events, `onLevel` the microphone's loudness, and `onFailure` the error that ends it all. */
export class Realtime {
  #socket;
  #stream;
  #context;
  #isClosed = false;
  #pieces = []; // The latest sound that was sent. Each is {at, samples}, where `at` counts samples.
  #sent = 0;
  isInSpeech = false; // While this is set, no sound is forgotten.

  constructor({ intent, onEvent, onLevel, onFailure }) {
    Object.assign(this, { intent, onEvent, onLevel, onFailure });
  }

  /** Connect and start to listen, unless `close` is called meanwhile. `readFields` returns the values for `update`. */
  async open(history, readFields) {
    const items = await Promise.all(history.map(async ({ role, content }) => {
      const parts = Array.isArray(content) ? content : [{ type: "text", text: content }];
      return { type: "message", role, content: await Promise.all(parts.map((part) => contentOf(part, role))) };
    }));
    this.#stream = await openMicrophone();
    if (this.#isClosed) return closeMicrophone(this.#stream);
    this.#stream.getTracks()[0].onended = () => this.onFailure(new Error("The microphone was disconnected."));
    this.#context = new AudioContext({ sampleRate: FORMAT.rate });
    await this.#context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
    if (this.#isClosed) return;
    this.#socket = openSocket(withModel("v1/realtime", this.intent === "transcription" ? { intent: this.intent } : {}));
    this.#socket.onmessage = ({ data }) => this.onEvent(JSON.parse(data));
    this.#socket.onclose = () => this.onFailure(new Unreachable(NOT_OPENED));
    this.#socket.onopen = () => {
      this.#socket.onclose = () => this.onFailure(new Unreachable("Hands-free mode has ended, because its connection closed."));
      this.update(readFields());
      for (const item of items) this.send("conversation.item.create", { item });
      const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
      const capture = new AudioWorkletNode(this.#context, "capture", mono);
      capture.port.onmessage = ({ data }) => this.#append(data);
      this.#context.createMediaStreamSource(this.#stream).connect(capture);
    };
  }

  send(type, fields) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  /** Give the session the form's values. A null seed undoes an earlier one. */
  update({ inputs, params, seed = null }) {
    this.send("session.update", { session: { type: this.intent, inputs, params, seed } });
  }

  #append(floats) {
    if (this.#isClosed) return;
    const samples = toPcm(floats);
    this.send("input_audio_buffer.append", { audio: encoded(samples) });
    this.#pieces.push({ at: this.#sent, samples });
    this.#sent += samples.length;
    while (!this.isInSpeech && this.#pieces[0].at < this.#sent - KEPT_S * FORMAT.rate) this.#pieces.shift();
    this.onLevel(Math.max(...floats.map(Math.abs)));
    if (this.#sent > KEPT_S * FORMAT.rate && this.#socket.bufferedAmount > MAX_UNSENT_BYTES) {
      this.onFailure(new Error("Hands-free mode has ended, because the connection is too slow for the microphone's sound."));
    }
  }

  /** Return what the microphone heard between two of the server's times. */
  recording(startMs, endMs) {
    const [start, end] = [startMs, endMs].map((ms) => (ms * FORMAT.rate) / 1000);
    const pieces = this.#pieces.filter(({ at, samples }) => at + samples.length > start && at < end);
    return new File([wav(pieces.map(({ samples }) => samples), FORMAT)], "speech.wav", { type: "audio/wav" });
  }

  close() {
    this.#isClosed = true;
    if (this.#socket) Object.assign(this.#socket, { onopen: null, onmessage: null, onclose: null }).close();
    if (this.#stream) closeMicrophone(this.#stream);
    this.#context?.close();
  }
}
