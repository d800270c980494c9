// What explorer.py writes into the page. An instruction is its position in `instructions`.

interface ModuleData {
  /** Each takes the next so many instructions. The entry comes first. */
  computations: [name: string, size: number][];
  instructions: InstructionData[];
  strings: string[];
  colorings: { name: string; title: string; key: ClassData[]; classes: number[] }[];
  opening: { names: string[]; radius: number | null; colorBy: string };
  costs: CostData | null;
  memory: MemoryData | null;
  shardings: ShardingData | null;
  collectives: Collective[] | null;
  /** Why one of those four is missing. */
  gaps: [subject: string, reason: string][];
  /** Only on the page of `hlo-diff`. */
  changes?: ChangeData;
}

type InstructionData = [
  name: string,
  line: string,
  isRoot: number,
  isInlined: number,
  strings: number[],
  operands: number[],
  waitsFor: number[],
  calls: [role: number, computation: number, operator: number][],
];

type ClassData = [label: string, fill: string, border: string];

/** Under the names that `--stage=cost-json` has. */
interface Figures {
  flops: number;
  bytes_moved: number;
  collective_bytes: number;
  is_lower_bound: boolean;
}

type SpentData = [
  instruction: number,
  runs: number,
  flops: number,
  moved: number,
  sent: number,
  isLowerBound: number,
];

interface Scope extends Figures {
  scope: string;
  scopes: Scope[];
}

interface CostData {
  total: Figures;
  /** These add up to the total. */
  own: SpentData[];
  /** Loops and calls with all that they enter, and the instructions inside fusions. */
  derived: SpentData[];
  unknownTrips: number[];
  uncounted: number[];
  places: [scope: string[], line: string, direction: string, instructions: number[]][];
  scopes: Scope[];
  source_lines: (Figures & { source: string })[];
  directions: (Figures & { direction: string })[];
}

/** An array is in memory from the step `start` until just before `end`. */
type Stay = [
  start: number,
  end: number,
  bytes: number,
  maker: number,
  isArgument: boolean,
  partOfTuple: string,
];

interface MemoryData {
  peak: number;
  arguments: number;
  results: number;
  temporaries: number;
  isCompiled: boolean;
  peakStep: number;
  /** The instruction of each step, or -1 at the start and the end. */
  steps: number[];
  stays: Stay[];
}

interface Tiles {
  kind: string;
  /** For each dimension, into how many pieces it is cut. */
  counts: number[];
  copies: number;
  /** The first few devices of the first few tiles. */
  devices: number[][];
}

interface ShardingData {
  devices: number;
  /** Whether shapes are those of one device's tiles, or those of arrays that are yet to be cut. */
  isPartitioned: boolean;
  isYetToBeCut: boolean;
  tiles: [label: string, tiles: Tiles][];
  tileShapes: [instruction: number, shape: string][];
  resharded: [instruction: number, operandPositions: number[]][];
}

interface Collective {
  instruction: number;
  groups: string;
  members: string;
  axes: string[];
  /** What one device receives in one trip. */
  bytes: number;
  trips: number;
  isLowerBound: boolean;
  reason: string;
}

interface ChangeData {
  total: Figures | null;
  peakMemory: number | null;
  heading: [name: string, before: string, after: string][];
  changed: [instruction: number, formerLine: string, aspects: string[], replaced: string[]][];
  removed: number[];
  formerOperands: [user: number, operand: number][];
}
