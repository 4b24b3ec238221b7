/** The options of a call. `null` or `undefined` leaves one at its default. */
import { knownOptions } from "./errors.js";
const SHARED = [
    "scale",
    "causal",
    "qOffset",
    "window",
    "softcap",
    "alibiSlopes",
    "sinks",
    "kvLens",
    "blockSize",
    "backend",
];
const FORWARD = ["pageTable", "returnLse"];
export const DENSE_ONLY = ["mask", "bias", "blockMask"];
const TAKES = {
    attention: [...SHARED, ...DENSE_ONLY, ...FORWARD],
    attentionVarlen: [...SHARED, ...FORWARD],
    attentionBackward: [...SHARED, ...DENSE_ONLY, "dlse", "cuSeqlensQ", "cuSeqlensK", "deterministic"],
};
export function givenOptions(operation, options) {
    return knownOptions(operation, options, TAKES[operation]);
}
