// Draws the waterfall of each stage's queue and run time.

import { $, clipped, div, duration, percent, small, stages } from "./dom.js";

export function addTiming(stage) {
  const [queue, first, figures] = [div("queue"), div("first"), small("")];
  const bar = div("bar", queue);
  const row = div("timing", clipped("h3", stage.name), div("track", bar, first), figures);
  stage.timing = { queue, first, figures, bar, row };
  stage.began = stage.first = stage.ended = stage.stats = null;
  $("waterfall").append(row);
}

export function drawTimings(total) {
  for (const stage of stages.values()) {
    const { timing, stats } = stage;
    const began = stats?.began_s ?? stage.began;
    timing.row.hidden = began === null;
    if (timing.row.hidden) continue;
    $("timings").hidden = false;
    const ended = stats?.ended_s ?? stage.ended ?? total;
    const first = stats?.first_s ?? stage.first;
    // With `each`, the queue and run times are sums over items that overlap.
    const queued = stats ? stats.queue_s / Math.max(ended - began, stats.queue_s + stats.run_s) : 0;
    Object.assign(timing.bar.style, { left: percent(began / total), width: percent((ended - began) / total) });
    timing.queue.style.width = percent(queued);
    timing.first.hidden = first === null;
    timing.first.style.left = percent(first / total);
    const figures = stats ? [`queue ${duration(stats.queue_s)}`, `run ${duration(stats.run_s)}`] : [duration(ended - began)];
    if (first !== null) figures.push(`first ${duration(first)}`);
    if (stats?.largest_batch > 1) figures.push(`batch ${stats.largest_batch}`);
    timing.figures.textContent = (stats && stage.each ? "Σ " : "") + figures.join(" · ");
  }
}
