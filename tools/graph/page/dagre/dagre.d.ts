// As much of dagre as the page uses.

interface DagreGraph {
  setGraph(options: Record<string, number>): void;
  setNode(id: string, size: Size): void;
  setEdge(from: string, to: string, options: { weight?: number }): void;
  graph(): Size;
  node(id: string): Point;
  edge(from: string, to: string): { points: Point[] };
}

declare const dagre: {
  graphlib: { Graph: new () => DagreGraph };
  layout(graph: DagreGraph): void;
};
