// Draws the waterfall of each stage's queue and run time.

import { $, cached, clipped, div, duration, percent, setChildren, setText, small } from "./dom.js";

const rowOf = cached(({ name }) => {
  const [queue, first, figures] = [div("queue"), div("first"), small("")];
  const bar = div("bar", queue);
  return { queue, first, figures, bar, element: div("timing", clipped("h3", name), div("track", bar, first), figures) };
});

function drawRow(stage, total) {
  const { stats } = stage;
  const row = rowOf(stage);
  const began = stats?.began_s ?? stage.began;
  const ended = stats?.ended_s ?? stage.ended ?? total;
  const first = stats?.first_s ?? stage.first ?? null;
  // With `each` or calls, the queue and run times are sums over parts that overlap.
  const queued = stats ? stats.queue_s / Math.max(ended - began, stats.queue_s + stats.run_s) : 0;
  Object.assign(row.bar.style, { left: percent(began / total), width: percent((ended - began) / total) });
  row.queue.style.width = percent(queued);
  row.first.hidden = first === null;
  row.first.style.left = percent(first / total);
  const figures = stats ? [`queue ${duration(stats.queue_s)}`, `run ${duration(stats.run_s)}`] : [duration(ended - began)];
  if (first !== null) figures.push(`first ${duration(first)}`);
  if (stats?.largest_batch > 1) figures.push(`batch ${stats.largest_batch}`);
  if (stats?.calls) figures.push(stats.calls > 1 ? `${stats.calls} calls` : "1 call");
  if (stats?.reused) figures.push("reused");
  setText(row.figures, (stats && stage.each ? "Σ " : "") + figures.join(" · "));
  return row.element;
}

export function showTimings(run) {
  const timed = run?.stages.filter(({ began }) => began !== undefined) ?? [];
  $("timings").hidden = !timed.length;
  setChildren($("waterfall"), timed.map((stage) => drawRow(stage, run.seconds)));
}
