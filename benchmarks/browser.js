// Times one model in onnxkiln's WebAssembly and in onnxruntime-web, in turns. browser.py prepares the folder.

import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

const [folder, turns, seconds] = process.argv.slice(2);
const { inputs, load } = await import(`./${folder}/net.js`);
ort.env.wasm.numThreads = 1;
ort.env.logLevel = "error";

const shapes = JSON.parse(readFileSync(`${folder}/shapes.json`, "utf8"));
const feed = ({ name, type, array }, at) => {
  const data = new array(new Uint8Array(readFileSync(`${folder}/${at}.bin`)).buffer);
  return [name, new ort.Tensor(type, data, shapes[at])];
};
const feeds = Object.fromEntries(inputs.map(feed));
const engines = [await load(), await ort.InferenceSession.create(readFileSync(`${folder}/net.onnx`))];

async function turn(engine) {
  const start = performance.now();
  let runs = 0;
  do {
    await engine.run(feeds);
    runs++;
  } while (performance.now() - start < 1000 * seconds);
  return (performance.now() - start) / runs;
}

const times = [];
for (let i = 0; i < 3 + Number(turns); i++) times.push([await turn(engines[0]), await turn(engines[1])]);

const ours = engines[0].run(feeds), theirs = await engines[1].run(feeds);
const errors = Object.entries(theirs).map(([name, { data }]) => {
  const largest = (of) => data.reduce((most, x, at) => Math.max(most, Math.abs(of(x, at))), 0);
  return largest((x, at) => x - ours[name].data[at]) / largest((x) => x);
});
// The first turns let the engine's optimising compiler finish.
console.log(JSON.stringify({ times: times.slice(3), error: Math.max(...errors), version: ort.env.versions.web }));
