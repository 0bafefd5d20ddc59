// An AudioWorklet that posts the microphone's samples to the page in pieces of a fixed length.

const PIECE = 768; // 32 ms at 24 kHz, and a multiple of the 128 samples that each call brings.

registerProcessor("capture", class extends AudioWorkletProcessor {
  piece = new Float32Array(PIECE);
  filled = 0;

  process([[samples]]) {
    if (!samples) return true;
    this.piece.set(samples, this.filled);
    this.filled = (this.filled + samples.length) % PIECE;
    if (!this.filled) this.port.postMessage(this.piece);
    return true;
  }
});
