// A graph, from its boxes and edges to their places.

interface TextLine {
  type: "name" | "heading" | "small" | "callee";
  text: string;
  /** What a click on it does. */
  attributes?: Attributes;
}

interface Box extends Area {
  instruction: Instruction;
  /** The fusion that it is drawn inside. */
  caller?: Instruction;
  lines: TextLine[];
  /** The inside of a fusion that is opened in place. Its lines stand below that. */
  inner?: Picture;
}

interface Edge {
  from: Box;
  to: Box;
  style: "data" | "control" | "former";
  label: string;
  /** The parameter inside `to` at which it ends. */
  inlet?: Box;
  /** The way between the boxes. Every other point lies between two rows. */
  points: Point[];
  start: Point;
  end: Point;
}

/** A loose end, for the operands or the users that are left out. */
interface Cut {
  box: Box;
  side: "operand" | "user";
  count: number;
  at: Point;
}

interface Picture extends Size {
  boxes: Map<Instruction, Box>;
  edges: Edge[];
  cuts: Cut[];
}
