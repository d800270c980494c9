// The module's instructions and computations, linked to each other.

import { byId } from "../elements.js";

/** @type {ModuleData} */
export const data = JSON.parse(byId("module").textContent);

/** @type {Instruction[]} */
export const instructions = [];
/** @type {Computation[]} */
export const computations = data.computations.map(readComputation);
instructions.forEach(linkInstruction);
for (const [user, operand] of data.changes?.formerOperands ?? []) {
  instructions[user].formerOperands.push(instructions[operand]);
  instructions[operand].formerUsers.push(instructions[user]);
}

/**
 * @param {ModuleData["computations"][number]} row
 * @param {number} position
 */
function readComputation([name, size], position) {
  const computation = /** @type {Computation} */ ({ name, isEntry: position === 0 });
  const own = Array.from({ length: size }, () => readInstruction(computation));
  const root = own.findLast((each) => each.isRoot) ?? own[size - 1];
  return Object.assign(computation, { instructions: own, root, callers: [] });
}

/** @param {Computation} computation */
function readInstruction(computation) {
  const number = instructions.length;
  const [name, line, isRoot, isInlined, strings] = data.instructions[number];
  const [opcode, shape, heading, details, origin, sharding, opName, stack] = strings.map(
    (each) => data.strings[each],
  );
  const parameter = /^parameter\((\d+)\)$/.exec(opcode);
  instructions.push({
    number,
    name,
    line,
    isRoot: Boolean(isRoot),
    isInlined: Boolean(isInlined),
    opcode: parameter ? "parameter" : opcode,
    parameterNumber: parameter ? Number(parameter[1]) : undefined,
    shape,
    heading,
    details: details ? details.split("\n") : [],
    origin,
    sharding,
    opName,
    stack: stack ? stack.split("\n") : [],
    computation,
    operands: [],
    users: [],
    waitsFor: [],
    awaitedBy: [],
    formerOperands: [],
    formerUsers: [],
    calls: [],
  });
  return instructions[number];
}

/** @param {Instruction} each */
function linkInstruction(each) {
  const [, , , , , operands, waitsFor, calls] = data.instructions[each.number];
  for (const number of operands) {
    const { users } = instructions[number];
    each.operands.push(instructions[number]);
    if (users.at(-1) !== each) users.push(each);
  }
  for (const number of waitsFor) {
    each.waitsFor.push(instructions[number]);
    instructions[number].awaitedBy.push(each);
  }
  for (const [role, number, operator] of calls) {
    const callee = computations[number];
    each.calls.push({ role: data.strings[role], callee, operator: data.strings[operator] });
    if (callee.callers.at(-1) !== each) callee.callers.push(each);
  }
}

/**
 * `names` is a computation's and an instruction's, or just one of them. Several computations may
 * have an instruction of one name.
 * @param {string[]} names
 * @returns {Place[]}
 */
export function findPlaces(names) {
  const [first, second, ...rest] = names.map((name) => name.replace(/^%/, ""));
  const computation = computations.find((each) => each.name === first);
  if (computation && second === undefined) return [{ computation }];
  const searched = second === undefined ? instructions : (computation?.instructions ?? []);
  const found = rest.length ? [] : searched.filter((each) => each.name === (second ?? first));
  return found.map(placeOf);
}

/**
 * @param {Instruction | Computation} target
 * @returns {Place}
 */
export function placeOf(target) {
  return "computation" in target
    ? { computation: target.computation, instruction: target }
    : { computation: target };
}

/** @param {Instruction} each */
export const fusedBy = (each) => (each.opcode === "fusion" ? each.calls[0]?.callee : undefined);
