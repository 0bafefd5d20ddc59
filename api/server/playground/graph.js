// Draws the stages and their edges, with each stage's state and load.

import { $, clipped, div, percent, setText, small } from "./dom.js";
import { pipeline } from "./pipeline.js";

let stages = new Map(); // By name: each stage's description and elements.
const resizes = new ResizeObserver(drawEdges);
let edges = []; // Each has its SVG `path`, the `stage` that it leads to, and the `stops` on its way.

export function buildGraph() {
  const layers = [];
  stages = new Map(pipeline.stages.map((stage) => [stage.name, { ...stage }]));
  edges = [];
  $("edges").replaceChildren();
  for (const stage of stages.values()) {
    const callers = pipeline.stages.filter(({ calls }) => calls.includes(stage.name)).map(({ name }) => name);
    stage.sources = (stage.only_called ? callers : stage.after).map((name) => stages.get(name));
    stage.depth = Math.max(-1, ...stage.sources.map(({ depth }) => depth)) + 1;
    stage.lanes = [];
    stage.label = small("state");
    stage.fill = div("fill");
    stage.gauges = div("gauges");
    const kind = stage.type.split(":").pop() + (stage.each ? " · each" : "") + (callers.length ? " · called" : "");
    stage.node = div(
      "node", clipped("h3", stage.name), div("row", clipped("small", kind), stage.label),
      div("track", stage.fill), stage.gauges,
    );
    const said = (relation, names) => (names.length ? `, ${relation} ${names.join(" and ")}` : "");
    const ariaLabel = `Stage ${stage.name}${said("after", stage.after)}${said("called by", callers)}`;
    Object.assign(stage.node, { role: "group", ariaLabel });
    (layers[stage.depth] ??= div("layer")).append(stage.node);
  }
  for (const stage of stages.values()) {
    for (const source of stage.sources) {
      // An edge that passes a layer gets a lane in it, so that it runs beside the nodes there.
      const lanes = layers.slice(source.depth + 1, stage.depth).map(
        (layer, index) => (source.lanes[index] ??= layer.appendChild(div("lane"))),
      );
      const path = $("edges").appendChild(document.createElementNS("http://www.w3.org/2000/svg", "path"));
      path.classList.toggle("call", stage.only_called);
      edges.push({ path, stage, stops: [source.node, ...lanes, stage.node] });
    }
  }
  $("layers").replaceChildren($("edges"), ...layers);
  resizes.disconnect();
  for (const element of [$("layers"), ...layers]) resizes.observe(element);
}

function drawEdges() {
  const down = getComputedStyle($("layers")).flexDirection === "column";
  const point = (along, across) => (down ? `${across} ${along}` : `${along} ${across}`);
  const span = ({ offsetLeft: x, offsetTop: y, offsetWidth: w, offsetHeight: h }) =>
    down ? [y, y + h, x + w / 2] : [x, x + w, y + h / 2];
  for (const { path, stops } of edges) {
    let [, from, at] = span(stops[0]);
    let line = `M${point(from, at)}`;
    for (const [start, end, middle] of stops.slice(1).map(span)) {
      const half = (from + start) / 2;
      line += `C${point(half, at)} ${point(half, middle)} ${point(start, middle)}L${point(end, middle)}`;
      [from, at] = [end, middle];
    }
    path.setAttribute("d", line);
  }
}

/** Show how far each stage has come in a run. A run of another config, or none, leaves them all idle. */
export function showStates(run) {
  const records = run?.fingerprint === pipeline.fingerprint ? run.stages : [];
  for (const stage of stages.values()) {
    const { state = "idle", share = 0, label } = records.find(({ name }) => name === stage.name) ?? {};
    stage.node.dataset.state = state;
    setText(stage.label, (state === "running" && label) || state);
    stage.fill.style.width = percent(state === "done" ? 1 : share);
  }
  for (const { path, stage } of edges) path.dataset.state = stage.node.dataset.state;
}

export function showLoad(load) {
  $("load").textContent = `${load.requests} in the pipeline · ${load.waiting} waiting`;
  for (const [name, stage] of stages) {
    const now = load.stages[name];
    const gauge = (label, count) => small(count ? "busy" : "", `${label} ${count}`);
    const unready = now.replicas.filter((state) => state !== "ready");
    stage.gauges.replaceChildren(
      gauge("queue", now.queued), gauge("run", now.running), gauge("batch", now.batch),
      ...[...new Set(unready)].map((state) => small("busy", state)),
    );
  }
}
