// The model "@name", exported by onnxkiln.

/** A dense row-major array. Booleans are 0 or 1, and float16 and its kin are their bits. */
export interface Tensor<Data> {
  data: Data;
  dims: readonly number[];
}

export interface Feeds {@feeds}

/** An output with `labels` is a classifier's scores, with a column for each label. */
export interface Results {@results}

/** What each run carries to the next, if the export was made with --carry or --along. */
export interface State {@state}

export interface Model {
  /** The results are copies, which later runs leave alone. After an error the model stays usable. */
  run(feeds: Feeds): Results;
  /** Put the carried values back to their first ones. */
  reset(): void;
  /** Copies of the carried values. */
  state(): State;
  /** Go on from such copies. */
  restore(state: State): void;
}

/** A URL, a path in Node, or the file's bytes. */
export type Source = string | URL | ArrayBuffer | ArrayBufferView;

export interface Options {
  /** By default @name.wasm, beside the module. */
  wasm?: Source | WebAssembly.Module;
  /** By default @name.wasm.weights, beside the module, if the export has that file. */
  weights?: Source;
  /** For random operators that have no seed of their own. */
  seed?: number | bigint;
}

/** Each model has a memory of its own, which goes when the model is collected. */
export function load(options?: Options): Promise<Model>;

export interface Port {
  readonly name: string;
  /** As NumPy names it, or "string". */
  readonly type: string;
  /** A length that may vary is its name, or null. */
  readonly dims: readonly (number | string | null)[];
  readonly labels?: readonly (string | bigint)[];
}

export const inputs: readonly Port[];
export const outputs: readonly Port[];
export const carried: readonly Port[];
