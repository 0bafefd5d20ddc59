// Plays clips of sound as they arrive, each starting on the sample after the last one's end.

import { $ } from "./dom.js";

const LEAD_S = 0.05; // A clip that is scheduled for "now" would lose its first samples.
const contexts = new Map(); // By sample rate. Clips that were resampled one by one would click where they meet.
let current = null;

/** The sound of one answer. Starting another stops this one. */
export class Playback {
  #clips = []; // Each is {source, context, start, seconds}.
  #stoppedAt = null; // The seconds that had been played when it was stopped.
  #unfinished = 0;

  constructor() {
    stopSound();
    current = this;
  }

  /** Queue 16-bit samples, with their channels interleaved. */
  add({ samples, rate, channels }) {
    const length = Math.floor(samples.length / channels);
    if (this.#stoppedAt !== null || !length || rate < 3000) return; // Web Audio plays no lower rate.
    if (!contexts.has(rate)) contexts.set(rate, new AudioContext({ sampleRate: rate }));
    const context = contexts.get(rate);
    context.resume();
    const buffer = context.createBuffer(channels, length, rate);
    for (let channel = 0; channel < channels; channel++) {
      const row = buffer.getChannelData(channel);
      for (let index = 0; index < length; index++) row[index] = samples[index * channels + channel] / 32768;
    }
    const last = this.#clips.at(-1);
    const left = last ? last.start + last.seconds - last.context.currentTime : 0;
    const isNext = left > 0 && last.context === context;
    const start = Math.round(rate * (isNext ? last.start + last.seconds : context.currentTime + Math.max(left, LEAD_S))) / rate;
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    source.onended = () => this.#count(-1);
    source.start(start);
    this.#clips.push({ source, context, start, seconds: buffer.duration });
    this.#count(1);
  }

  #count(change) {
    this.#unfinished += change;
    $("silence").hidden = !current.isPlaying;
  }

  get isPlaying() {
    return this.#stoppedAt === null && this.#unfinished > 0;
  }

  /** Stop, play no later clip, and return the seconds that were played. */
  stop() {
    const played = ({ context, start, seconds }) => Math.max(0, Math.min(seconds, context.currentTime - start));
    this.#stoppedAt ??= this.#clips.reduce((sum, clip) => sum + played(clip), 0);
    for (const { source } of this.#clips.splice(0)) source.stop();
    this.#count(0);
    return this.#stoppedAt;
  }
}

export const stopSound = () => current?.stop();
