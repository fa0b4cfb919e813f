// Paint the part of the scene that is in view.

const FAMILIES = [
  [/Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN|Tree|SVM|Linear(Cl|Re)/, "#d6e6fb", "#5b8fd6"],
  [/^(If|Loop|Scan|SequenceMap)$/, "#ebe2fa", "#9273cf"],
  [/Shape|shape|queeze|Transpose|Concat|Split|Slice|Gather|Expand|Flatten|Cast|Identity/, "#eef1f4", "#a3afbb"],
  [/Pool|Reduce|Norm|Softmax|Arg|TopK/, "#d9f2e6", "#56a984"],
  [/./, "#fdf3d9", "#cfa94a"],
];
const ACCENT = "#1d5fb8", HEAT = "#e0592a", INK = "#1f2933", FAINT = "#52606d";
const LEGIBLE = 0.4;

const canvas = document.getElementById("graph");
const view = { x: 0, y: 0, zoom: 1, scene: null, selected: null };
const slowest = nodes.reduce((most, node) => Math.max(most, node.seconds ?? 0), 0);

function write(pen, text, x, y, font, colour, most) {
  if (view.zoom < LEGIBLE) return;
  pen.font = `${font} system-ui, sans-serif`;
  pen.fillStyle = colour;
  pen.fillText(text, x, y, most);
}

function rounded(pen, x, y, w, h, radius, fill, stroke, thickness = 1) {
  pen.beginPath();
  pen.roundRect(x, y, w, h, radius);
  Object.assign(pen, { fillStyle: fill, strokeStyle: stroke, lineWidth: Math.max(thickness, 0.7 / view.zoom) });
  pen.fill();
  pen.stroke();
}

/** Where a value leaves its maker. Several outputs share the width. */
function outlet(item, value) {
  const share = (item.makes.indexOf(value) + 0.5) / item.makes.length - 0.5;
  return item.makes.length > 1 ? item.x + share * item.w : item.x;
}

function paintEdges(pen, edges, colour, thickness) {
  pen.beginPath();
  for (const { from, to, value } of edges) {
    const start = outlet(from, value), top = from.floor + 14, bottom = to.y - 5, middle = (top + bottom) / 2;
    const reach = to.above.length > 1 || to.bodies ? to.w * 0.35 : 0;
    const end = to.x + Math.max(-reach, Math.min(reach, (start - to.x) * (to.bodies ? 1 : 0.25)));
    pen.moveTo(start, from.y + from.h);
    pen.lineTo(start, top);
    pen.bezierCurveTo(start, middle, end, middle, end, bottom);
    pen.lineTo(end, to.y);
    if (to.kind !== "bend") {
      pen.moveTo(end - 3.5, to.y - 6);
      pen.lineTo(end, to.y - 1);
      pen.lineTo(end + 3.5, to.y - 6);
    }
  }
  Object.assign(pen, { strokeStyle: colour, lineWidth: Math.max(thickness, 0.5 / view.zoom) });
  pen.stroke();
}

function paintCaptions(pen, item) {
  const most = item.makes.length > 1 ? item.room / item.makes.length - 12 : item.room;
  for (const value of item.makes) {
    const x = outlet(item, value), y = item.y + item.h + 11;
    Object.assign(pen, { font: "10px system-ui, sans-serif", fillStyle: "#f8fafc" });
    const width = Math.min(pen.measureText(caption(value)).width, most);
    pen.fillRect(x - width / 2, y - 6, width, 12);
    write(pen, caption(value), x, y, "10px", FAINT, most);
  }
}

function paintNode(pen, item) {
  const { node, x, y, w, h } = item, left = x - w / 2, chosen = node === view.selected;
  const [, fill, stroke] = FAMILIES.find(([pattern]) => pattern.test(node.op_type));
  pen.setLineDash(node.engine === "native" ? [] : [5, 3]);
  const outside = node.engine === "host" || node.engine === "numpy";
  rounded(pen, left, y, w, h, 6, fill, chosen ? ACCENT : outside ? "#c62828" : stroke, chosen ? 3 : 1 + outside);
  pen.setLineDash([]);
  const marker = node.bodies.length ? (node.open ? "▾ " : "▸ ") : "";
  write(pen, marker + item.title, x, y + 14, "600 13px", INK, w - 10);
  write(pen, item.subtitle, x, y + 29, "10px", FAINT, w - 10);
  if (node.seconds > slowest / 100) {
    pen.fillStyle = HEAT;
    pen.fillRect(left + 4, y + BOX_HEIGHT - 4, ((w - 8) * node.seconds) / slowest, 3);
  }
}

function paintPort(pen, { title, x, y, w, h }) {
  rounded(pen, x - w / 2, y, w, h, h / 2, "#3e4c59", "#3e4c59");
  write(pen, title, x, y + h / 2, "12px", "white", w - 14);
}

function paintGraph() {
  const { pen, width, height } = surface(canvas), chosen = view.selected;
  const right = view.x + width / view.zoom, bottom = view.y + height / view.zoom;
  pen.scale(view.zoom, view.zoom);
  pen.translate(-view.x, -view.y);
  Object.assign(pen, { textAlign: "center", textBaseline: "middle", lineJoin: "round" });
  const touched = new Set(chosen ? [...chosen.reads, ...chosen.outputs] : []);
  for (const part of view.scene.parts.filter(({ y, h }) => y + h > view.y && y - BODY_TITLE < bottom)) {
    if (part.name) {
      rounded(pen, part.x, part.y, part.w, part.h, 4, "#f8fafc", "#cdbfe9");
      write(pen, part.name, part.x + part.w / 2, part.y - 10, "italic 12px", FAINT, part.w);
    }
    const edges = part.edges.filter(({ from, to }) => to.y > view.y && from.y < bottom);
    paintEdges(pen, edges, "#9aa5b1", 1.1);
    paintEdges(pen, edges.filter(({ value }) => touched.has(value)), ACCENT, 1.8);
    for (const item of part.items) {
      if (item.kind === "bend" || item.floor + LAYER_GAP < view.y || item.y > bottom) continue;
      if (item.x + item.room / 2 < view.x || item.x - item.room / 2 > right) continue;
      (item.node ? paintNode : paintPort)(pen, item);
      if (view.zoom >= LEGIBLE) paintCaptions(pen, item);
    }
  }
}

/** The innermost box under a point of the canvas. An unfolded holder answers only for its title. */
function nodeAt(offsetX, offsetY) {
  const x = view.x + offsetX / view.zoom, y = view.y + offsetY / view.zoom;
  const under = (box) => Math.abs(x - box.x) <= box.w / 2 && y >= box.y && y <= box.y + BOX_HEIGHT;
  return [...view.scene.boxes.values()].find(under)?.node ?? null;
}

function zoomAt(factor, offsetX = canvas.clientWidth / 2, offsetY = canvas.clientHeight / 2) {
  const zoom = Math.min(3, Math.max(Math.min(0.2, fittingZoom()), view.zoom * factor));
  view.x += offsetX / view.zoom - offsetX / zoom;
  view.y += offsetY / view.zoom - offsetY / zoom;
  view.zoom = zoom;
}

function fittingZoom() {
  return Math.min(1.2, canvas.clientWidth / view.scene.w, canvas.clientHeight / view.scene.h) || 1;
}

function centre(x, y, zoom) {
  Object.assign(view, { zoom, x: x - canvas.clientWidth / 2 / zoom, y: y - canvas.clientHeight / 2 / zoom });
}
