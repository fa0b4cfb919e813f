// What the user can do.

const MOST_UNFOLDED = 200;
const byId = (id) => document.getElementById(id);
const painters = [paintGraph, ...charts(jumpTo)];
let frame = 0, matches = [], current = 0;

function repaint() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => painters.forEach((paint) => paint()));
}

function rebuild() {
  view.scene = sceneOf(report);
  const constants = nodes.filter((node) => node.constant).length;
  const hidden = constants ? `; ${constants} are constants` : "";
  byId("status").textContent = `${view.scene.boxes.size} of ${nodes.length} nodes drawn${hidden}`;
}

function select(node) {
  view.selected = node;
  byId("panel").replaceChildren(...(node ? details(node, jumpTo, toggle) : summary(jumpTo)));
  repaint();
}

/** A constant has no box, so the view goes to the first node that uses it. */
function jumpTo(node) {
  let shown = node;
  while (shown?.constant) shown = shown.outputs.flatMap((value) => value.readers)[0];
  const around = [];
  for (let holder = shown?.holder; holder; holder = holder.holder) around.push(holder);
  if (around.some((holder) => !holder.open)) {
    around.forEach((holder) => (holder.open = true));
    rebuild();
  }
  const box = view.scene.boxes.get(shown);
  if (box) centre(box.x, box.y + BOX_HEIGHT / 2, Math.max(view.zoom, 0.9));
  select(node);
}

/** The holder stays where it is on the screen. */
function toggle(node) {
  const before = view.scene.boxes.get(node);
  node.open = !node.open;
  rebuild();
  const after = view.scene.boxes.get(node);
  view.x += after.x - before.x;
  view.y += after.y - before.y;
  select(node);
}

/** The whole graph if that can be read, and otherwise its beginning. */
function start(open) {
  holders.forEach((holder) => (holder.open = open));
  rebuild();
  const { w, h, parts } = view.scene, zoom = Math.max(fittingZoom(), 0.85);
  const x = w * zoom <= canvas.clientWidth ? w / 2 : (parts[0].items[0]?.x ?? 0);
  centre(x, Math.min(h, canvas.clientHeight / zoom) / 2, zoom);
  select(null);
}

/** Exact names come first, then nodes that match in part, then those that read a matching value. */
function search(query) {
  const rank = (node) => {
    const own = [node.name, node.op_type, ...node.outputs.map((y) => y.name)].map((text) => text.toLowerCase());
    const read = () => node.inputs.some((name) => name.toLowerCase().includes(query));
    return own.includes(query) ? 0 : own.some((text) => text.includes(query)) ? 1 : read() ? 2 : -1;
  };
  const ranked = [[], [], []];
  if (query) nodes.forEach((node) => ranked[rank(node)]?.push(node));
  matches = ranked.flat();
  showMatch(0);
}

function showMatch(position) {
  current = (position + matches.length) % matches.length || 0;
  const first = current - (current % MOST_LISTED);
  const lines = matches.slice(first, first + MOST_LISTED).map((node, i) => {
    const line = button(`${node.op_type} ${nameOf(node)}`, () => showMatch(first + i));
    return Object.assign(line, { className: first + i === current ? "current" : "" });
  });
  const head = matches.length ? `${current + 1} of ${matches.length}; Enter for the next` : "No match";
  byId("matches").replaceChildren(...(byId("search").value.trim() ? [element("small", head), ...lines] : []));
  if (matches.length) {
    byId("matches").scrollTop = lines[current - first].offsetTop - lines[0].offsetTop;
    jumpTo(matches[current]);
  }
}

function pan(x, y) {
  view.x += x / view.zoom;
  view.y += y / view.zoom;
}

const painting = (action) => (event) => {
  action(event);
  repaint();
};

canvas.onpointerdown = (down) => {
  let last = down, dragged = false;
  canvas.setPointerCapture(down.pointerId);
  canvas.onpointermove = painting((move) => {
    dragged ||= Math.hypot(move.clientX - down.clientX, move.clientY - down.clientY) > 4;
    pan(last.clientX - move.clientX, last.clientY - move.clientY);
    last = move;
  });
  canvas.onlostpointercapture = () => (canvas.onpointermove = null);
  canvas.onpointerup = (up) => dragged || select(nodeAt(up.offsetX, up.offsetY));
};
canvas.ondblclick = () => view.selected?.bodies.length && toggle(view.selected);
canvas.onwheel = painting((event) => {
  event.preventDefault();
  const notch = Math.max(-30, Math.min(30, event.deltaY));
  if (event.ctrlKey || event.metaKey) zoomAt(Math.exp(-notch / 100), event.offsetX, event.offsetY);
  else pan(event.deltaX, event.deltaY);
});

byId("search").oninput = (event) => search(event.target.value.trim().toLowerCase());
byId("search").onkeydown = (event) => {
  if (event.key === "Enter") showMatch(current + (event.shiftKey ? -1 : 1));
};
byId("title").onclick = () => select(null);
byId("fold").onclick = () => start(false);
byId("unfold").onclick = () => start(true);
byId("in").onclick = painting(() => zoomAt(1.5));
byId("out").onclick = painting(() => zoomAt(1 / 1.5));
byId("fit").onclick = painting(() => centre(view.scene.w / 2, view.scene.h / 2, fittingZoom()));
byId("fold").hidden = byId("unfold").hidden = !holders.length;
document.title = byId("title").textContent = report.name;

start(nodes.length <= MOST_UNFOLDED);
new ResizeObserver(repaint).observe(canvas);
