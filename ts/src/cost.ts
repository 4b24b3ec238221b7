/**
 * Counts of what materialised and tiled attention hold, compute and move. Nothing here is measured.
 * This is the twin of Python's `tilewise.cost`, and docs/cost.md derives the formulas.
 */

import { FLOATS, type FloatDtype, STORAGE } from "./dtypes.js";
import { flag, integer, knownOptions, positive, wrongValue } from "./errors.js";

const STATE_BYTES = 4; // scores, m, total and acc are float32 on chip
const MAX_SIZE = 2 ** 40;

/** The two roofs: arithmetic in TFLOP/s, and main memory in GB/s. */
export interface Machine {
  readonly tflops: number;
  readonly bandwidth: number;
}

/** Nominal peaks of the SXM parts (the A100 has 40 GB): dense 16-bit TFLOP/s, float32 TFLOP/s, and GB/s. */
export const GPUS = { a100: [312, 19.5, 1555], h100: [989, 67, 3350], h200: [989, 67, 4800] } as const;

function bytesOf(dtype: FloatDtype): number {
  if (!FLOATS.includes(dtype)) throw wrongValue("dtype", FLOATS.join(" or "), dtype);
  return STORAGE[dtype].BYTES_PER_ELEMENT;
}

export function machineOf(gpu: keyof typeof GPUS, dtype: FloatDtype): Machine {
  if (!Object.hasOwn(GPUS, gpu)) throw wrongValue("gpu", `one of ${Object.keys(GPUS).join(", ")}`, gpu);
  const [half, single, bandwidth] = GPUS[gpu];
  return { tflops: bytesOf(dtype) === 4 ? single : half, bandwidth };
}

/** The FLOPs per byte above which arithmetic binds. */
export const ridgeOf = ({ tflops, bandwidth }: Machine): number => (1e3 * tflops) / bandwidth;

interface Counts {
  readonly scoreSlots: number;
  readonly multiplyAdds: number;
  readonly bytesMoved: number;
  readonly workspaceBytes: number;
  readonly onChipBytes: number;
}

/** One head's forward pass by one method: the counts, and the roofline's prediction. */
export interface Cost extends Counts {
  readonly flopsPerByte: number;
  readonly bound: "memory" | "arithmetic";
  readonly leastSeconds: number;
}

export interface CostOptions {
  /** The default is float16. */
  readonly dtype?: FloatDtype;
  readonly causal?: boolean;
  /** The default is an H100. */
  readonly machine?: Machine;
}

function predict(machine: Machine, counts: Counts): Cost {
  const flops = 2 * counts.multiplyAdds;
  const arithmetic = flops / (positive("machine.tflops", machine.tflops) * 1e12);
  const memory = counts.bytesMoved / (positive("machine.bandwidth", machine.bandwidth) * 1e9);
  const bound = memory > arithmetic ? "memory" : "arithmetic";
  return { ...counts, flopsPerByte: flops / counts.bytesMoved, bound, leastSeconds: Math.max(memory, arithmetic) };
}

/** The keys that all blocks of queries read between them, and the scores that they compute. */
function visits(n: number, tile: number, causal: boolean): { keys: number; scores: number } {
  const earlier = Math.floor((n - 1) / tile); // every block but the last, which may be ragged and reads all keys
  const keys = causal ? (tile * earlier * (earlier + 1)) / 2 : earlier * n;
  return { keys: keys + n, scores: tile * keys + (n - earlier * tile) * n };
}

/**
 * The cost of attention over `n` queries and `n` keys. `tiled` fetches K and V from main memory again for each block
 * of queries, and `tiledCached` finds them in a cache after the first time. A real kernel lies between the two.
 */
export function estimate(
  n: number,
  d: number,
  tile: number,
  options: CostOptions = {},
): Record<"materialised" | "tiled" | "tiledCached", Cost> {
  for (const [name, value] of Object.entries({ n, d, tile })) integer(name, value, 1, MAX_SIZE);
  const given: CostOptions = knownOptions("estimate", options, ["dtype", "causal", "machine"]);
  const { dtype = "float16", causal = false, machine = machineOf("h100", dtype) } = given;
  const size = bytesOf(dtype);
  const side = Math.min(tile, n);
  const { keys, scores } = visits(n, side, flag("causal", causal));
  const tiles = {
    scoreSlots: side * side,
    multiplyAdds: 2 * scores * d,
    workspaceBytes: 0,
    onChipBytes: 3 * side * d * size + side * (side + d + 2) * STATE_BYTES,
  };
  return {
    materialised: predict(machine, {
      scoreSlots: n * n,
      multiplyAdds: 2 * n * n * d,
      bytesMoved: (4 * n * d + 4 * n * n) * size,
      workspaceBytes: n * n * size,
      onChipBytes: 0,
    }),
    tiled: predict(machine, { ...tiles, bytesMoved: (2 * n * d + 2 * keys * d) * size }),
    tiledCached: predict(machine, { ...tiles, bytesMoved: 4 * n * d * size }),
  };
}
