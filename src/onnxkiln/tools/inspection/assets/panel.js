// The side panel. Strings become text nodes and are never parsed, whatever a model calls its parts.

const MOST_LISTED = 50;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

const button = (text, onclick) => Object.assign(element("button", text), { onclick });
const section = (title, children) => (children.length ? [element("h3", title), ...children] : []);

function facts(pairs) {
  const cells = pairs.flatMap(([term, detail]) => [element("dt", term), element("dd", String(detail))]);
  return cells.length ? [element("dl", ...cells)] : [];
}

function valueLine(value, target, choose) {
  const name = target ? button(value.name, () => choose(target)) : value.name;
  const notes = [typeOf(value), value.bytes === null ? "" : bytes(value.bytes), value.constant ? "constant" : ""];
  return element("p", name, element("small", notes.filter(Boolean).join(" · ")));
}

function nodeLines(some, choose, detail = () => "") {
  const line = (node) => element("p", button(`${node.op_type} ${nameOf(node)}`, () => choose(node)), detail(node));
  const more = some.length > MOST_LISTED ? [element("small", `and ${some.length - MOST_LISTED} more`)] : [];
  return [...some.slice(0, MOST_LISTED).map(line), ...more];
}

function summary(choose) {
  const timed = nodes.filter((node) => node.seconds).sort((a, b) => b.seconds - a.seconds);
  const outside = nodes.filter((node) => node.engine === "host" || node.engine === "numpy");
  return [
    element("h2", report.name),
    element("small", Object.entries(report.opsets).map((pair) => pair.join(" ")).join(", ")),
    ...section("Totals", facts(report.totals)),
    ...section("Inputs", report.inputs.map((value) => valueLine(value, value.readers[0], choose))),
    ...section("Outputs", report.results.map((value) => valueLine(value, value.maker, choose))),
    ...section("Not native", nodeLines(outside, choose, (node) => element("small", node.note))),
    ...section("Slowest", nodeLines(timed.slice(0, 8), choose, (node) => ` ${duration(node.seconds)}`)),
    ...section("Controls", [
      element("small", "Drag or scroll to move. Pinch, or scroll with Ctrl, to zoom."),
      element("small", "Click a node for its details, and double-click one with subgraphs to fold it."),
    ]),
  ];
}

function details(node, choose, toggle) {
  const costs = [
    ["runs", node.note ? `${node.engine}: ${node.note}` : node.engine + (node.in_integers ? ", in integers" : "")],
    ["FLOPs", count(node.flops)],
    ["scratch", bytes(node.scratch_bytes)],
    ["live after", bytes(node.live_bytes)],
  ];
  if (node.seconds !== null) {
    costs.push(["time", `${duration(node.seconds)}, ${((100 * node.seconds) / (report.seconds || 1)).toFixed(1)}%`]);
  }
  const folding = button(node.open ? "Fold" : "Unfold", () => toggle(node));
  return [
    element("h2", node.op_type),
    element("p", nameOf(node), element("small", node.constant ? "A constant, so it is not drawn." : "")),
    ...(node.bodies.length ? [Object.assign(folding, { id: "toggle" })] : []),
    ...section("Cost", facts(costs)),
    ...section("Attributes", facts(Object.entries(node.attributes))),
    ...section("Inputs", node.operands.map((value) => valueLine(value, value.maker, choose))),
    ...section("Outputs", node.outputs.map((value) => valueLine(value))),
    ...section("Read by", nodeLines([...new Set(node.outputs.flatMap((value) => value.readers))], choose)),
    ...section("Inside", nodeLines(node.holder ? [node.holder] : [], choose)),
  ];
}
