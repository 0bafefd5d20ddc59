// Finds the sound in a run's events, plays it as it arrives, and keeps it with the run as one file.

import { filesIn, joinClips, readWav, replaced } from "./files.js";
import { Playback } from "./playback.js";
import { stageOf } from "./record.js";

/** Plays the sound of the stage that speaks or, if none does, of the first stage that gives any. */
export class Speaker {
  #playback = new Playback();
  #clips = []; // Those that came in `chunk` or `item` events.
  #chunked = new Set(); // The items whose output repeats their chunks.

  constructor(run) {
    this.run = run;
    this.stage = run.answers.speech?.[0];
  }

  /** Play an event's sound. Return the event, without the clips that `keep` joins into one file. */
  async hear(event) {
    const files = event.call === undefined ? filesIn(event, "$audio") : [];
    if (!files.length || (this.stage ??= event.stage) !== event.stage) return event;
    const isWhole = event.type === "stage_ended";
    const isRepeat = isWhole ? this.#clips.length > 0 : event.type === "item" && this.#chunked.has(event.item);
    if (!isRepeat) {
      // A task's output has its sound both in `audio` and in `value`.
      const clips = await Promise.all((event.output?.audio ? filesIn(event.output.audio, "$audio") : files).map(readWav));
      if (clips.includes(null)) return event;
      clips.forEach((clip) => this.#playback.add(clip));
      if (isWhole) return event;
      this.#clips.push(...clips);
      if (event.type === "chunk") this.#chunked.add(event.item);
    }
    return replaced(event, (part) => (part.$audio instanceof Blob ? { $audio: null } : undefined));
  }

  keep() {
    if (this.#clips.length) stageOf(this.run, this.stage).sounds = joinClips(this.#clips);
  }
}
