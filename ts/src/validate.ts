/** Turns the arguments of a call into a `Problem`, or throws an error that names the one at fault. */

import { FLOATS, type FloatDtype } from "./dtypes.js";
import { describe, finite, flag, integer, positive, wrongType, wrongValue } from "./errors.js";
import { DENSE_ONLY, type Given } from "./options.js";
import type { Problem, Sequence } from "./problem.js";
import { address, broadcast, expectShape, read, rearrange, toNumbers, toView, type View } from "./tensor.js";

const MAX_HEAD_DIM = 256;
const INDEX_DTYPES = ["int32", "int64"] as const;

function optional<Checked>(value: unknown, check: (value: unknown) => Checked): Checked | undefined {
  return value === undefined ? undefined : check(value);
}

function pair(name: string, value: unknown, allowed: string): readonly [unknown, unknown] {
  if (!Array.isArray(value) || value.length !== 2) throw wrongType(name, allowed, value);
  return [value[0], value[1]];
}

/** An index or float option as a view, whether it came as a tensor or as a bare list. */
function listOrTensor(name: string, value: unknown, kind: "indices" | "floats"): View {
  let data = value;
  if (Array.isArray(value) && kind === "indices") {
    data = BigInt64Array.from(value, (item, i) => BigInt(integer(`${name}[${i}]`, item, -(2 ** 62), 2 ** 62)));
  } else if (Array.isArray(value)) {
    if (value.some((item) => typeof item !== "number")) throw wrongType(name, "a list of numbers", value);
    data = Float32Array.from(value);
  }
  const tensor = ArrayBuffer.isView(data) ? { data, shape: [(data as Int32Array).length] } : data;
  return toView(name, tensor, kind === "indices" ? INDEX_DTYPES : ["float32"]);
}

function perSequence(name: string, value: unknown, count: number): Float64Array {
  return toNumbers(expectShape(name, listOrTensor(name, value, "indices"), [count]));
}

/** A `[tokens, H, ·]` view as `[1, H, tokens, ·]`. */
export const unpack = (view: View): View => rearrange(view, [null, 1, 0, 2]);

function operand(name: string, tensor: unknown, dtypes: readonly FloatDtype[], packed: boolean): View {
  const view = toView(name, tensor, dtypes);
  if (view.shape.length !== (packed ? 3 : 4)) {
    throw wrongValue(
      `${name}.shape`,
      packed ? "[tokens, heads, features]" : "[batch, heads, tokens, features]",
      view.shape,
    );
  }
  integer(`the last axis of ${name}`, view.shape.at(-1), 1, MAX_HEAD_DIM);
  return packed ? unpack(view) : view;
}

function checkOperands(q: View, k: View, v: View, paged: boolean): void {
  const same = (what: string, name: string, got: number, other: string, wanted: number) => {
    if (got !== wanted) throw wrongValue(`the ${what} of ${name}`, `${wanted}, as in ${other}`, got);
  };
  if (!paged) same("batch size", "k", k.shape[0], "q", q.shape[0]);
  same("last axis", "k", k.shape[3], "q", q.shape[3]);
  same(paged ? "page count" : "batch size", "v", v.shape[0], "k", k.shape[0]);
  same("head count", "v", v.shape[1], "k", k.shape[1]);
  same(paged ? "page size" : "length", "v", v.shape[2], "k", k.shape[2]);
  if (paged) integer("the page size of k", k.shape[2], 1);
  integer("the head count of q", q.shape[1], 1);
  if (k.shape[1] === 0 || q.shape[1] % k.shape[1] !== 0) {
    throw wrongValue("the head count of k", `a divisor of the ${q.shape[1]} heads of q`, k.shape[1]);
  }
}

function boundaries(name: string, value: unknown, tokens: number): Float64Array {
  const view = listOrTensor(name, value, "indices");
  if (view.shape.length !== 1 || view.shape[0] === 0) throw wrongValue(`${name}.shape`, "[B + 1]", view.shape);
  const starts = toNumbers(view);
  const last = starts.length - 1;
  if (starts[0] !== 0) throw wrongValue(`${name}[0]`, "0", starts[0]);
  if (starts[last] !== tokens) throw wrongValue(`${name}[${last}]`, `the number of tokens, ${tokens}`, starts[last]);
  for (let b = 1; b <= last; b++) integer(`${name}[${b}]`, starts[b], starts[b - 1], tokens);
  return starts;
}

/** The table as `[1, B, maxPages]`. */
function pageTableOf(given: Given, count: number): View {
  const view = toView("pageTable", given.pageTable, INDEX_DTYPES);
  if (view.shape.length !== 2 || view.shape[0] !== count) {
    throw wrongValue("pageTable.shape", `[${count}, maxPages]`, view.shape);
  }
  if (given.kvLens === undefined) throw wrongType("kvLens", "given with pageTable", undefined);
  if (given.cuSeqlensK !== undefined) throw wrongType("cuSeqlensK", "null with pageTable", given.cuSeqlensK);
  return rearrange(view, [null, 0, 1]);
}

function checkPages(pageTable: View, k: View, { index, keys }: Sequence): void {
  for (let slot = 0; slot * k.shape[2] < keys; slot++) {
    integer(`pageTable[${index}, ${slot}]`, read(pageTable, address(pageTable, 0, index, slot)), 0, k.shape[0] - 1);
  }
}

function offsetsOf(value: unknown, count: number): Float64Array {
  if (typeof value === "object") return perSequence("qOffset", value, count);
  return new Float64Array(count).fill(integer("qOffset", value));
}

function layoutOf(q: View, k: View, given: Given, packed: boolean): Pick<Problem, "sequences" | "pageTable"> {
  const queryStarts = packed ? boundaries("cuSeqlensQ", given.cuSeqlensQ, q.shape[2]) : undefined;
  const count = queryStarts ? queryStarts.length - 1 : q.shape[0];
  const pageTable = optional(given.pageTable, () => pageTableOf(given, count));
  const keyStarts = packed && !pageTable ? boundaries("cuSeqlensK", given.cuSeqlensK, k.shape[2]) : undefined;
  if (keyStarts && keyStarts.length !== count + 1) {
    throw wrongValue("cuSeqlensK.length", `${count + 1}, as in cuSeqlensQ`, keyStarts.length);
  }
  const kvLens = optional(given.kvLens, (value) => perSequence("kvLens", value, count));
  const qOffsets = optional(given.qOffset, (value) => offsetsOf(value, count));

  const sequences = Array.from({ length: count }, (_, index): Sequence => {
    const queryStart = queryStarts?.[index] ?? 0;
    const keyStart = keyStarts?.[index] ?? 0;
    const queries = queryStarts ? queryStarts[index + 1] - queryStart : q.shape[2];
    const capacity = keyStarts ? keyStarts[index + 1] - keyStart : k.shape[2] * (pageTable?.shape[2] ?? 1);
    const keys = integer(`kvLens[${index}]`, kvLens?.[index] ?? capacity, 0, capacity);
    const qOffset = qOffsets?.[index] ?? keys - queries;
    return { index, batch: packed ? 0 : index, queryStart, keyStart, queries, keys, qOffset };
  });
  if (pageTable) for (const sequence of sequences) checkPages(pageTable, k, sequence);
  return { sequences, pageTable };
}

function reachOf({ causal = false, window = [null, null] }: Given): Pick<Problem, "left" | "right"> {
  const [left, right] = pair("window", window, "[left, right]").map((bound, side) =>
    bound === null || bound === undefined ? Infinity : integer(`window[${side}]`, bound, 0),
  );
  return { left, right: flag("causal", causal) ? 0 : right };
}

function masksOf(q: View, keys: number, given: Given): Pick<Problem, "mask" | "bias" | "blockMask" | "blockSize"> {
  const [height, width] = pair("blockSize", given.blockSize ?? [128, 128], "[queries, keys]").map((size, axis) =>
    integer(`blockSize[${axis}]`, size, 1),
  );
  const [batch, heads, queries] = q.shape;
  const scores = [batch, heads, queries, keys];
  const blocks = [batch, heads, Math.ceil(queries / height), Math.ceil(keys / width)];
  const spread = (name: (typeof DENSE_ONLY)[number], dtypes: View["dtype"][], shape: number[]) =>
    optional(given[name], (value) => broadcast(name, toView(name, value, dtypes), shape));
  return {
    mask: spread("mask", ["bool"], scores),
    bias: spread("bias", [...new Set(["float32" as const, q.dtype])], scores),
    blockMask: spread("blockMask", ["bool"], blocks),
    blockSize: [height, width],
  };
}

function slopesOf(value: unknown, count: number, heads: number): Float64Array {
  const view = listOrTensor("alibiSlopes", value, "floats");
  if (![String([heads]), String([count, heads])].includes(String(view.shape))) {
    throw wrongValue("alibiSlopes.shape", `[${heads}] or ${describe([count, heads])}`, view.shape);
  }
  return toNumbers(broadcast("alibiSlopes", view, [count, heads]));
}

export function validate(operands: Record<"q" | "k" | "v", unknown>, given: Given, packed: boolean): Problem {
  for (const name of DENSE_ONLY) {
    if (packed && given[name] !== undefined) throw wrongType(name, "left out for packed inputs", given[name]);
  }
  const paged = given.pageTable !== undefined;
  const q = operand("q", operands.q, FLOATS, packed);
  const dtype = q.dtype as FloatDtype;
  const k = operand("k", operands.k, [dtype], packed && !paged);
  const v = operand("v", operands.v, [dtype], packed && !paged);
  checkOperands(q, k, v, paged);

  const heads = q.shape[1];
  const { sequences, pageTable } = layoutOf(q, k, given, packed);
  return {
    ...{ q, k, v, dtype, packed, sequences, pageTable },
    ...reachOf(given),
    ...masksOf(q, k.shape[2] * (pageTable?.shape[2] ?? 1), given),
    scale: finite("scale", given.scale ?? 1 / Math.sqrt(q.shape[3])),
    softcap: optional(given.softcap, (value) => positive("softcap", value)),
    alibiSlopes: optional(given.alibiSlopes, (value) => slopesOf(value, sequences.length, heads)),
    sinks: optional(given.sinks, (value) =>
      toNumbers(expectShape("sinks", listOrTensor("sinks", value, "floats"), [heads])),
    ),
  };
}
