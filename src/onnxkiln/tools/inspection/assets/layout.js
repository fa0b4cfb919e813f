// A layered drawing. A value that skips layers has one lane for all its readers, so the work grows with the
// number of values alive rather than with the number of edges.

const BOX_HEIGHT = 40, PORT_HEIGHT = 24, LAYER_GAP = 42, PADDING = 16, BODY_TITLE = 22, SWEEPS = 8;

const caption = (value) => (value.shape ? `[${clipped(value.shape.join(", "), 34)}]` : (value.type ?? "?"));
const captionsOf = (item) => item.makes.map(caption);

function portItem(value, reads, makes) {
  const title = tail(value.name, 26);
  return { kind: "port", value, title, w: 26 + 6.8 * title.length, h: PORT_HEIGHT, reads, makes };
}

function nodeItem(node) {
  const title = clipped(node.op_type, 30), subtitle = tail(nameOf(node), 24);
  const w = Math.max(84, 8.4 * title.length + (node.bodies.length ? 56 : 24), 6 * subtitle.length + 20);
  const item = { kind: "node", node, title, subtitle, w, h: BOX_HEIGHT, reads: node.reads, makes: node.outputs };
  if (node.open) {
    item.bodies = node.bodies.map(([name, body]) => ({ name, ...laidOut(body) }));
    item.w = Math.max(w, item.bodies.reduce((sum, body) => sum + body.w + PADDING, PADDING));
    item.h += BODY_TITLE + Math.max(...item.bodies.map((body) => body.h)) + PADDING;
  }
  return item;
}

/** Each item goes just below what it reads, and one that reads nothing just above its first reader.
 * A constant result has neither, and goes last. */
function layered(items) {
  const makers = new Map(items.flatMap((item) => item.makes.map((value) => [value, item])));
  for (const item of items) {
    item.reads = item.reads.filter((value) => makers.has(value) && makers.get(value) !== item);
    item.layer = item.reads.reduce((layer, value) => Math.max(layer, makers.get(value).layer + 1), 0);
    for (const maker of item.reads.map((value) => makers.get(value))) {
      maker.needed = Math.min(maker.needed ?? Infinity, item.layer);
    }
  }
  for (const item of items) if (!item.reads.length && item.needed) item.layer = item.needed - 1;
  const last = items.reduce((most, item) => Math.max(most, item.layer), 0);
  for (const item of items) if (!item.makes.length && !item.reads.length) item.layer = last;

  const layers = [], edges = [], lanes = new Map();
  const add = (item) => (layers[item.layer] ??= []).push(Object.assign(item, { above: [], below: [] }));
  const join = (from, to, value) => {
    from.below.push(to);
    to.above.push(from);
    edges.push({ from, to, value });
  };
  items.forEach(add);
  for (const item of items) {
    for (const value of item.reads) {
      if (!lanes.has(value)) lanes.set(value, [makers.get(value)]);
      const lane = lanes.get(value);
      while (lane.at(-1).layer < item.layer - 1) {
        const bend = { kind: "bend", w: 0, h: 0, makes: [], layer: lane.at(-1).layer + 1 };
        add(bend);
        join(lane.at(-1), bend, value);
        lane.push(bend);
      }
      join(lane[item.layer - 1 - lane[0].layer], item, value);
    }
  }
  return { layers: layers.filter(Boolean), edges };
}

/** The positions nearest to those wanted that keep the order and the distances: isotonic regression. */
function spread(layer) {
  const pools = [];
  let offset = 0;
  layer.forEach((item, i) => {
    offset += i ? (layer[i - 1].room + item.room) / 2 : 0;
    item.offset = offset;
    const pool = { sum: item.wanted - offset, size: 1 };
    while (pools.length && pools.at(-1).sum / pools.at(-1).size > pool.sum / pool.size) {
      const before = pools.pop();
      pool.sum += before.sum;
      pool.size += before.size;
    }
    pools.push(pool);
  });
  const shifts = pools.flatMap((pool) => Array(pool.size).fill(pool.sum / pool.size));
  layer.forEach((item, i) => (item.x = shifts[i] + item.offset));
}

/** Sweep down and up, moving each item towards its neighbours. That also undoes most crossings. */
function arrange(layers) {
  for (const item of layers.flat()) {
    const captions = item.makes.length ? 5.6 * Math.max(...captionsOf(item).map((c) => c.length)) : 0;
    item.room = Math.max(item.w, captions * item.makes.length) + (item.kind === "bend" ? 14 : 26);
    item.x = 0;
  }
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    for (const layer of sweep % 2 ? [...layers].reverse() : layers) {
      for (const item of layer) {
        const side = sweep % 2 ? item.below : item.above;
        const near = sweep >= SWEEPS - 2 || !side.length ? [...item.above, ...item.below] : side;
        const pulls = near.length ? near : layer;
        item.wanted = pulls.reduce((sum, other) => sum + other.x, 0) / pulls.length;
      }
      spread(layer.sort((a, b) => a.wanted - b.wanted));
    }
  }
}

/** A graph's items around its own origin. Weights and constants are left to the panel. */
function laidOut(graph) {
  const given = [...graph.inputs, ...graph.captures.filter((value) => !value.constant)];
  const { layers, edges } = layered([
    ...given.map((value) => portItem(value, [], [value])),
    ...graph.nodes.filter((node) => !node.constant).map(nodeItem),
    ...graph.results.map((value) => portItem(value, [value], [])),
  ]);
  arrange(layers);
  let y = PADDING;
  for (const layer of layers) {
    const height = Math.max(...layer.map((item) => item.h));
    for (const item of layer) Object.assign(item, { y, floor: y + height });
    y += height + LAYER_GAP;
  }
  const items = layers.flat();
  const left = items.reduce((least, item) => Math.min(least, item.x - item.room / 2), Infinity);
  items.forEach((item) => (item.x -= left));
  const w = items.reduce((most, item) => Math.max(most, item.x + item.room / 2), 100);
  return { items, edges, w, h: Math.max(y - LAYER_GAP, 0) + PADDING };
}

/** Everything that is unfolded, in the page's coordinates and in the order of painting. */
function sceneOf(graph) {
  const whole = laidOut(graph), scene = { w: whole.w, h: whole.h, parts: [], boxes: new Map() };
  const place = (part, x, y) => {
    scene.parts.push(Object.assign(part, { x, y }));
    for (const item of part.items) {
      Object.assign(item, { x: item.x + x, y: item.y + y, floor: item.floor + y });
      if (item.node) scene.boxes.set(item.node, item);
      let left = item.x - item.w / 2 + PADDING;
      for (const body of item.bodies ?? []) {
        place(body, left, item.y + BOX_HEIGHT + BODY_TITLE);
        left += body.w + PADDING;
      }
    }
  };
  place(whole, 0, 0);
  return scene;
}
