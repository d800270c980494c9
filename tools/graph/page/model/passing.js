// Following a value across the border of a computation, and through the tuples that carry it.

import { removed } from "./findings.js";

/** @typedef {{value: Instruction, caller: Instruction, note: string}} Passed */

const TAKING_OPERANDS_IN_ORDER = /^(fusion|call|map|while|for|.*-start)$/;
const REDUCING_STARTS = /^(all-reduce|reduce-scatter)-start$/;
const NAMED_BRANCHES = ["true_computation", "false_computation"];

/** @param {Instruction} each */
const isLoop = (each) => each.opcode === "while" || each.opcode === "for";

/** @param {Instruction} loop */
const bodyOf = (loop) => loop.calls.find((call) => call.role === "body")?.callee;

/**
 * The value that `each` is an element of, and the indices that lead from there to it.
 * @param {Instruction} each
 */
function unpacked(each) {
  let whole = each;
  const path = [];
  for (const seen = new Set(); whole.opcode === "get-tuple-element" && !seen.has(whole); ) {
    seen.add(whole);
    path.unshift(Number(/\), index=(\d+)/.exec(whole.line)?.[1] ?? 0));
    whole = whole.operands[0] ?? whole;
  }
  return { whole, path };
}

/**
 * As far into `whole` as `tuple` instructions show.
 * @type {(whole: Instruction, path: number[], caller: Instruction, note: string) => Passed}
 */
const elementAt = (whole, path, caller, note) => {
  const [index, ...rest] = path;
  const element = whole.opcode === "tuple" && whole.operands[index];
  if (element) return elementAt(element, rest, caller, note);
  return { value: whole, caller, note: path.length ? `element ${path.join(",")}, ${note}` : note };
};

/** @type {(caller: Instruction, parameter: Instruction) => (Instruction | undefined)[]} */
const operandsFor = (caller, { computation, parameterNumber }) => {
  if (caller.opcode === "conditional") {
    return caller.calls
      .filter((call) => call.callee === computation)
      .map(({ role }) => Number(role.split(" ")[1] ?? NAMED_BRANCHES.indexOf(role)))
      .map((branch) => caller.operands[1 + branch]);
  }
  const takes =
    TAKING_OPERANDS_IN_ORDER.test(caller.opcode) && !REDUCING_STARTS.test(caller.opcode);
  return takes && parameterNumber !== undefined ? [caller.operands[parameterNumber]] : [];
};

/**
 * What `callers` give for a parameter or an element of one, or what a loop's result began as.
 * @param {Instruction} each
 * @param {Instruction[]} callers
 * @returns {Passed[]}
 */
export function passedIn(each, callers) {
  const { whole, path } = unpacked(each);
  if (isLoop(whole) && whole !== each && whole.operands[0]) {
    return [elementAt(whole.operands[0], path, whole, `before the first trip of ${whole.name}`)];
  }
  if (whole.opcode !== "parameter" || removed.has(whole)) return [];
  return callers.flatMap((caller) => {
    const given = operandsFor(caller, whole).flatMap((operand) =>
      operand ? [elementAt(operand, path, caller, `by ${caller.name}`)] : [],
    );
    const body = isLoop(caller) && bodyOf(caller);
    return body ? [...given, elementAt(body.root, path, caller, "by the trip before")] : given;
  });
}

/**
 * Where an element of the result of a loop, a conditional, a call or a fusion is computed.
 * @param {Instruction} each
 * @returns {Passed[]}
 */
export function passedOut(each) {
  const { whole, path } = unpacked(each);
  if (whole === each || !/^(fusion|call|while|for|conditional)$/.test(whole.opcode)) return [];
  return whole.calls
    .filter(({ role }) => role !== "condition")
    .map(({ callee }) => elementAt(callee.root, path, whole, `in ${callee.name}`));
}
