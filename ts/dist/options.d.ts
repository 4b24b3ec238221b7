/** The options of a call. `null` or `undefined` leaves one at its default. */
import type { Tensor } from "./tensor.js";
/** An int32 or int64 tensor, or a bare list when it has one axis. */
export type Indices = Tensor | readonly number[] | Int32Array | BigInt64Array;
/** A float32 tensor, or a bare list when it has one axis. */
export type Floats = Tensor | readonly number[] | Float32Array;
export type Backend = "auto" | "js" | "wasm";
type Optional<Fields> = {
    readonly [Name in keyof Fields]?: Fields[Name] | null | undefined;
};
interface SharedFields {
    /** Multiplies `q·k`. The default is `1 / sqrt(D)`. */
    scale: number;
    /** Query `i` stands at `pos = i + qOffset`, and sees key `j` only if `j <= pos`. */
    causal: boolean;
    /** One offset, or `[B]`. The default, keys minus queries, aligns bottom-right; 0 aligns top-left. */
    qOffset: number | Indices;
    /** `[left, right]`: key `j` is visible only if `pos - left <= j <= pos + right`. `null` leaves a side open. */
    window: readonly [number | null, number | null];
    /** A positive `c`: the scaled score `s` becomes `c * tanh(s / c)`. */
    softcap: number;
    /** `[Hq]` or `[B, Hq]`: adds `-slope * abs(pos - j)`. */
    alibiSlopes: Floats;
    /** `[Hq]`: one more unscaled logit for each head, in the denominator and in `lse` only. */
    sinks: Floats;
    /** `[B]`: key `j` exists only if `j < kvLens[b]`. */
    kvLens: Indices;
    /** The queries and keys in a block of `blockMask`. The default is `[128, 128]`. */
    blockSize: readonly [number, number];
    /** `"auto"`, the default, takes the fastest that can run the call. A named backend never falls back. */
    backend: Backend;
}
interface DenseFields {
    /** A `Uint8Array` tensor that broadcasts to `[B, Hq, Nq, Nk]`; zero hides a key. */
    mask: Tensor;
    /** float32 or the dtype of `q`, broadcast like `mask` and added unscaled; `-Infinity` hides a key. */
    bias: Tensor;
    /** Like `mask`, with one element for each block of `blockSize` queries and keys. Hidden blocks are skipped. */
    blockMask: Tensor;
}
interface ForwardFields {
    /** `[B, maxPages]`. Then `k` and `v` are `[pages, Hkv, pageSize, ·]`, and `kvLens` is required. */
    pageTable: Tensor;
    /** Has no effect: `lse` is always returned. */
    returnLse: boolean;
}
interface BackwardFields {
    /** The gradient of `lse`: float32, in its shape. */
    dlse: Tensor;
    /** For packed inputs, as in `attentionVarlen`. */
    cuSeqlensQ: Indices;
    cuSeqlensK: Indices;
    /** Has no effect: the same call always gives the same bits. */
    deterministic: boolean;
}
export type AttentionOptions = Optional<SharedFields & DenseFields & ForwardFields>;
export type VarlenOptions = Optional<SharedFields & ForwardFields>;
export type BackwardOptions = Optional<SharedFields & DenseFields & BackwardFields>;
type OptionName = keyof (AttentionOptions & BackwardOptions);
/** The options that are set, with values that are still to be checked. */
export type Given = {
    readonly [Name in OptionName]?: unknown;
};
export declare const DENSE_ONLY: readonly ["mask", "bias", "blockMask"];
declare const TAKES: {
    attention: ("alibiSlopes" | "backend" | "bias" | "blockMask" | "blockSize" | "causal" | "kvLens" | "mask" | "pageTable" | "qOffset" | "returnLse" | "scale" | "sinks" | "softcap" | "window")[];
    attentionVarlen: ("alibiSlopes" | "backend" | "blockSize" | "causal" | "kvLens" | "pageTable" | "qOffset" | "returnLse" | "scale" | "sinks" | "softcap" | "window")[];
    attentionBackward: ("alibiSlopes" | "backend" | "bias" | "blockMask" | "blockSize" | "causal" | "cuSeqlensK" | "cuSeqlensQ" | "deterministic" | "dlse" | "kvLens" | "mask" | "qOffset" | "scale" | "sinks" | "softcap" | "window")[];
};
export declare function givenOptions(operation: keyof typeof TAKES, options: unknown): Given;
export {};
