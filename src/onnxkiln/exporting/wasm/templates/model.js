// The model "@name", exported by onnxkiln. @name.d.ts describes this module.

export const inputs = [@inputs];
export const outputs = [@outputs];
export const carried = [@carried];
const CARRIED = inputs.length + outputs.length;

// Strings go in and come out as their indices here. -1 stands for any that the model does not know.
const STRINGS = [@strings];
const INDICES = new Map(STRINGS.map((text, index) => [text, BigInt(index)]));
const MARK = @{mark}n;
const CODE = () => new URL("@name.wasm", import.meta.url);
const WEIGHTS = @weights;
const MATH = { sin: Math.sin, cos: Math.cos, tan: Math.tan, fmod: (a, b) => a % b };
const MOST_BYTES = 2 ** 31;

export async function load({ wasm, weights, seed = Math.floor(Math.random() * 2 ** 53), ...rest } = {}) {
  for (const option of Object.keys(rest))
    throw new TypeError(`there is no option '${option}'; expected wasm, weights or seed`);
  if (weights !== undefined && !WEIGHTS)
    throw new TypeError("the weights are part of @name.wasm, so no others can be given");
  const [native, stored] = await Promise.all([
    instantiate(wasm ?? CODE()),
    WEIGHTS ? read(weights ?? WEIGHTS()) : new Uint8Array(),
  ]);
  return new Model(native, stored, BigInt(seed));
}

async function instantiate(source) {
  const bytes = source instanceof WebAssembly.Module ? null : await read(source);
  let native;
  try {
    const module = bytes ? await WebAssembly.compile(bytes) : source;
    native = (await WebAssembly.instantiate(module, { math: MATH })).exports;
  } catch (cause) {
    throw new Error(`cannot load @name.wasm, which needs WebAssembly with SIMD: ${cause.message}`, { cause });
  }
  if (native.onnxkiln_mark?.() !== MARK) throw new Error("@name.wasm and @name.js come from different exports");
  return native;
}

async function read(source) {
  if (ArrayBuffer.isView(source)) return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  if (kindOf(source) === "ArrayBuffer") return new Uint8Array(source);
  if (typeof source !== "string" && !(source instanceof URL))
    throw new TypeError(`a file is given as ${kindOf(source)}; expected a URL, a path or its bytes`);
  try {
    const files = globalThis.process?.getBuiltinModule?.("node:fs/promises");
    if (files && `${source}`.startsWith("file:")) return await files.readFile(new URL(source));
    if (files && !/^[a-z]{2,}:/i.test(source)) return await files.readFile(source);
    const response = await fetch(source);
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    return new Uint8Array(await response.arrayBuffer());
  } catch (cause) {
    throw new Error(`cannot read ${source}: ${cause.message}`, { cause });
  }
}

class Model {
  #native;

  constructor(native, weights, seed) {
    this.#native = native;
    const address = allocated(weights.length, "the weights", native.allocate);
    this.#view(Uint8Array, address, weights.length).set(weights);
    this.#check(native.init(address, weights.length, seed));
  }

  run(feeds) {
    tensorsFor(inputs, feeds, "input").forEach((tensor, at) => this.#feed(inputs[at], at, tensor));
    this.#check(this.#native.plan());
    outputs.forEach((port, position) => {
      const at = inputs.length + position, dims = this.#dims(port, at);
      if (!dims.includes(-1)) this.#reserve(port, at, product(dims));
    });
    this.#check(this.#native.run());
    return Object.fromEntries(outputs.map((port, at) => [port.name, this.#fetch(port, inputs.length + at)]));
  }

  reset() {
    this.#native.reset();
  }

  state() {
    const copy = (port, index) => {
      this.#check(this.#native.measure_state(index));
      this.#reserve(port, CARRIED, product(this.#dims(port, CARRIED)));
      this.#check(this.#native.get_state(index));
      return [port.name, this.#fetch(port, CARRIED)];
    };
    return Object.fromEntries(carried.map(copy));
  }

  restore(state) {
    const tensors = tensorsFor(carried, state, "carried value"), before = this.state();
    try {
      this.#replace(tensors);
    } catch (error) {
      this.#replace(carried.map((port) => before[port.name]));
      throw error;
    }
  }

  #replace(tensors) {
    tensors.forEach((tensor, index) => {
      this.#feed(carried[index], CARRIED, tensor);
      this.#check(this.#native.set_state(index));
    });
  }

  #feed(port, at, { data, dims }) {
    const numbers = port.type === "string" ? data.map((text) => INDICES.get(text) ?? -1n) : data;
    this.#view(port.array, this.#reserve(port, at, data.length), data.length).set(numbers);
    this.#view(BigInt64Array, this.#native.shape(at), dims.length).set(dims.map(BigInt));
  }

  #fetch(port, at) {
    const dims = this.#dims(port, at), numbers = this.#view(port.array, this.#native.data(at), product(dims));
    const data = port.type === "string" ? Array.from(numbers, (index) => STRINGS[index]) : numbers.slice();
    return port.labels ? { data, dims, labels: [...port.labels] } : { data, dims };
  }

  #dims(port, at) {
    const lengths = this.#view(BigInt64Array, this.#native.shape(at), port.dims.length);
    return port.dims.map((_, axis) => Number(lengths[axis]));
  }

  #reserve(port, at, count) {
    const reserve = (bytes) => this.#native.reserve(at, bytes);
    return allocated(count * port.array.BYTES_PER_ELEMENT, `'${port.name}'`, reserve);
  }

  // Memory moves when it grows, so a view must not outlive the next call. Addresses arrive signed.
  #view(array, address, count) {
    return new array(this.#native.memory.buffer, count && address >>> 0, count);
  }

  #check(status) {
    if (!status) return;
    const rest = new Uint8Array(this.#native.memory.buffer, this.#native.message() >>> 0);
    throw new Error(new TextDecoder().decode(rest.subarray(0, rest.indexOf(0))));
  }
}

function allocated(bytes, purpose, allocate) {
  const address = bytes < MOST_BYTES && allocate(bytes);
  if (!address) throw new RangeError(`cannot allocate ${bytes} bytes for ${purpose}`);
  return address;
}

function tensorsFor(ports, given, role) {
  if (kindOf(given) !== "Object")
    throw new TypeError(`expected an object with a tensor for each ${role}, not ${kindOf(given)}`);
  for (const name of Object.keys(given))
    if (!ports.some((port) => port.name === name))
      throw new TypeError(`there is no ${role} '${name}'; the model has ${listed(ports)}`);
  return ports.map((port) => checked(port, given, role));
}

function checked({ name, type, array, dims: expected }, feeds, role) {
  const refuse = (reason) => {
    throw new TypeError(`the ${role} '${name}' ${reason}`);
  };
  if (!Object.hasOwn(feeds, name)) refuse("is missing");
  const { data, dims } = feeds[name] ?? {};
  if (!data || !Array.isArray(dims)) refuse("is not a tensor; expected { data, dims }");
  if (type === "string") {
    if (!Array.isArray(data) || data.findIndex((text) => typeof text !== "string") >= 0)
      refuse("must have an array of strings as its data");
  } else if (kindOf(data).replace("Clamped", "") !== array.name) {
    refuse(`has its data in ${kindOf(data)}; expected ${array.name}, for ${type}`);
  }
  const isWrong = (length, axis) =>
    !Number.isSafeInteger(length) || length < 0 || (typeof expected[axis] === "number" && length !== expected[axis]);
  if (dims.length !== expected.length || dims.findIndex(isWrong) >= 0)
    refuse(`has the dims [${dims.join(", ")}]; expected [${expected.map((length) => length ?? "any").join(", ")}]`);
  if (data.length !== product(dims))
    refuse(`has ${data.length} elements; its dims [${dims.join(", ")}] need ${product(dims)}`);
  return { data, dims };
}

const kindOf = (value) => Object.prototype.toString.call(value).slice(8, -1);
const product = (dims) => dims.reduce((count, length) => count * length, 1);
const listed = (ports) => ports.map((port) => `'${port.name}'`).join(", ") || "none";
