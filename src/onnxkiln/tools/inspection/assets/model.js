// The report, with its names resolved to the values and nodes that they stand for.

const report = JSON.parse(document.getElementById("data").textContent);

/** Every node in the order that it runs: a body's nodes come before their holder. */
const nodes = [];

function link(graph, holder, outer) {
  const scope = new Map(outer);
  const define = (value, facts) => scope.set(value.name, Object.assign(value, { graph, readers: [] }, facts));
  graph.inputs.forEach((value) => define(value));
  graph.weights.forEach((value) => define(value, { constant: true }));
  const used = [];
  for (const node of graph.nodes) {
    node.holder = holder;
    node.operands = node.inputs.map((name) => scope.get(name));
    node.operands.forEach((value) => value.readers.push(node));
    node.bodies = Object.entries(node.subgraphs);
    const captures = node.bodies.flatMap(([, body]) => link(body, node, scope));
    node.reads = [...new Set([...node.operands, ...captures])];
    node.outputs.forEach((value) => define(value, { maker: node, constant: node.constant }));
    node.index = nodes.push(node) - 1;
    used.push(...node.reads);
  }
  graph.results = graph.outputs.map((value) => scope.get(value.name));
  graph.captures = [...new Set([...used, ...graph.results])].filter((value) => value.graph !== graph);
  return graph.captures;
}

link(report, null, []);

const holders = nodes.filter((node) => node.bodies.length);
const nameOf = (node) => node.name || node.outputs[0]?.name || "";
const typeOf = (value) => `${value.type ?? "?"} ${value.shape ? `[${value.shape.join(", ")}]` : ""}`.trim();
const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const tail = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

function scaled(figure, step, units) {
  if (typeof figure !== "number") return figure ?? "unknown";
  const power = Math.min(Math.floor(Math.log(Math.max(figure, 1)) / Math.log(step)), units.length - 1);
  return `${Number((figure / step ** power).toPrecision(4))} ${units[power]}`.trim();
}

const bytes = (figure) =>
  typeof figure === "string" ? `${figure} B` : scaled(figure, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const count = (figure) => scaled(figure, 1000, ["", "k", "M", "G", "T"]);
const duration = (seconds) => scaled(Math.round(seconds * 1e9), 1000, ["ns", "µs", "ms", "s"]);

/** A canvas's context, cleared, and measured in CSS pixels. */
function surface(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return { pen, width, height };
}
