// Runs for an export's verification. Tensors come and go as JSON, with numbers as their bytes in base64.

import { readFileSync, writeFileSync } from "node:fs";
import { inputs, load, outputs } from "./@name.js";

function decoded(port, { data, dims }) {
  if (port.type === "string") return { data, dims };
  return { data: new port.array(new Uint8Array(Buffer.from(data, "base64")).buffer), dims };
}

function encoded(port, { data, dims }) {
  return { data: port.type === "string" ? data : Buffer.from(data.buffer).toString("base64"), dims };
}

try {
  const model = await load();
  const found = JSON.parse(readFileSync("calls.json", "utf8")).map((call) => {
    const results = model.run(Object.fromEntries(inputs.map((port, at) => [port.name, decoded(port, call[at])])));
    return outputs.map((port) => encoded(port, results[port.name]));
  });
  writeFileSync("results.json", JSON.stringify(found));
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
