// Bar charts with a bar for each node, in the order that they run.

/** Returns the function that paints it. Where nodes share a pixel, the largest stands for them. */
function chart(id, measure, format, colour, describe, choose) {
  const figure = document.getElementById(id), plot = figure.querySelector("canvas");
  const legend = figure.querySelector("figcaption");
  const largest = (some) => some.reduce((a, b) => (measure(b) > measure(a) ? b : a));
  const top = measure(largest(nodes));
  let bars = [];
  const barAt = (event) => bars[Math.floor((event.offsetX / plot.clientWidth) * bars.length)] ?? bars.at(-1);

  figure.hidden = false;
  legend.textContent = describe(format(top));
  plot.onpointermove = (event) => (plot.title = `${barAt(event).label}: ${format(measure(barAt(event)))}`);
  plot.onclick = (event) => choose(barAt(event));

  return () => {
    const { pen, width, height } = surface(plot);
    const length = Math.max(1, Math.min(nodes.length, Math.floor(width / 2))), step = width / length;
    const first = (bar) => Math.floor((bar * nodes.length) / length);
    bars = Array.from({ length }, (_, bar) => largest(nodes.slice(first(bar), first(bar + 1))));
    bars.forEach((node, bar) => {
      const tall = Math.max(1, (height * measure(node)) / (top || 1)), wide = step > 5 ? step - 1 : step + 0.5;
      const index = view.selected?.index;
      if (index >= first(bar) && index < first(bar + 1)) {
        pen.fillStyle = "#1f293330";
        pen.fillRect(bar * step, 0, wide, height);
        pen.fillStyle = FAINT;
      } else {
        pen.fillStyle = colour;
      }
      pen.fillRect(bar * step, height - tall, wide, tall);
    });
  };
}

function memoryLegend(most) {
  const lengths = Object.entries(report.assumed.dims).map(([name, length]) => `${name}=${length}`);
  const missing = report.assumed.uncounted_values;
  return (
    `Live values after each node, before fusion: up to ${most}` +
    (lengths.length ? `, assuming ${lengths.join(", ")}.` : ".") +
    (missing ? ` Left out, of unknown size: ${missing}.` : "")
  );
}

function charts(choose) {
  if (!nodes.length) return [];
  const painters = [chart("memory", (node) => node.live_bytes, bytes, "#7fa9e0", memoryLegend, choose)];
  if (report.seconds !== null) {
    const legend = (most) => `Time per node: up to ${most}. Fused nodes share their kernel's time by FLOPs.`;
    painters.push(chart("time", (node) => node.seconds ?? 0, duration, "#ec9270", legend, choose));
  }
  return painters;
}
