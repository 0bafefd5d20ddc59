// Opens the microphone, and records a clip to attach to the request.

import { attachAll } from "./attachments.js";
import { $, next } from "./dom.js";
import { stopSound } from "./playback.js";
import { clearProblem, showProblem } from "./problems.js";

const CAUSES = {
  NotAllowedError: "The browser does not allow this page to use the microphone. Allow it in the site's settings.",
  NotFoundError: "The browser found no microphone.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

/** Return the microphone's stream, or throw an error that says why there is none. */
export async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("A browser offers its microphone only to a page on localhost or HTTPS.");
  return navigator.mediaDevices.getUserMedia({ audio: { channelCount: 1, echoCancellation: true } }).catch((error) => {
    throw new Error(CAUSES[error.name] ?? `The microphone cannot be opened: ${error.message}`);
  });
}

export const closeMicrophone = (stream) => stream.getTracks().forEach((track) => track.stop());

let recording = null; // While there is one: {isStopped, recorder, attached}, where `attached` is a promise.

async function record(state) {
  const stream = await openMicrophone();
  if (state.isStopped) return closeMicrophone(stream); // It was stopped while the browser asked for permission.
  const recorder = (state.recorder = new MediaRecorder(stream));
  const began = performance.now();
  const showTime = () => ($("record").textContent = `Stop · ${Math.floor((performance.now() - began) / 1000)} s`);
  const clock = setInterval(showTime, 250);
  showTime();
  recorder.start();
  const { data } = await next(recorder, "dataavailable");
  clearInterval(clock);
  closeMicrophone(stream);
  if (!data.size) throw new Error("The recording is empty. Record for longer.");
  const [type] = data.type.split(";");
  await attachAll([new File([data], `recording.${type.split("/")[1]}`, { type })]);
}

export const isRecording = () => recording !== null;

export function startRecording() {
  stopSound();
  clearProblem($("record"));
  $("record").ariaPressed = true;
  recording = {};
  recording.attached = record(recording).catch((error) => showProblem($("record"), error.message)).then(() => {
    recording = null;
    Object.assign($("record"), { ariaPressed: false, textContent: "Record" });
  });
}

/** Stop the recording, if there is one, and wait until it is attached. */
export async function stopRecording() {
  if (!recording) return;
  recording.isStopped = true;
  recording.recorder?.stop();
  if (recording.recorder) await recording.attached;
}
