// What the reader has chosen. Each section draws itself from this.
import { numberIn, onRestore, remember } from "./address";
import { type Range, report, type Series, seriesOf } from "./data";

type Listener = (change: "series" | "range") => void;

class View {
  name = report.summary.steps[0]?.name ?? "";
  series: Series | undefined = seriesOf(this.name)[0];
  range: Range = this.whole;
  // The steps that a finding names.
  marked: Range | undefined;
  // It is about all of those steps, and not about a few among them.
  markedIsLasting = false;
  // The key of the frame that a finding names in the flame graph.
  frame = "";
  private listeners: Listener[] = [];

  // All processes share one axis. A step that never ended is on it too.
  get whole(): Range {
    const all = seriesOf(this.name).map((each) => each.numbers);
    const unended = report.summary.incidents.filter(
      (each) => each.step_name === this.name && each.kind !== "slow",
    );
    return [
      Math.min(...all.map((each) => each[0]), ...unended.map((each) => each.number)),
      Math.max(...all.map((each) => each.at(-1) ?? 0), ...unended.map((each) => each.number + 1)),
    ];
  }

  on(listener: Listener): void {
    this.listeners.push(listener);
  }

  choose(name: string, series = seriesOf(name)[0]): void {
    const keepsRange = name === this.name;
    [this.name, this.series] = [name, series];
    if (!keepsRange) [this.range, this.marked] = [this.whole, undefined];
    remember({ name, process: series?.process, first: this.range[0], end: this.range[1] });
    for (const listener of this.listeners) listener("series");
  }

  show([first, end]: Range): void {
    const [least, most] = this.whole;
    const length = Math.min(Math.max(Math.round(end - first), 1), most - least);
    const start = Math.min(Math.max(Math.round(first), least), most - length);
    this.range = [start, start + length];
    remember({ first: start, end: start + length });
    for (const listener of this.listeners) listener("range");
  }

  zoom(factor: number): void {
    const [first, end] = this.range;
    const length = factor < 1 ? Math.floor((end - first) * factor) : (end - first) * factor;
    this.show([(first + end - length) / 2, (first + end + length) / 2]);
  }

  pan(share: number): void {
    const [first, end] = this.range;
    const by = Math.sign(share) * Math.ceil((end - first) * Math.abs(share));
    this.show([first + by, end + by]);
  }
}

export const view = new View();

onRestore((state) => {
  if (!state.has("evidence")) [view.marked, view.frame] = [undefined, ""];
  const name = state.get("name") ?? report.summary.steps[0]?.name ?? "";
  const series =
    seriesOf(name).find((each) => each.process === numberIn(state, "process")) ?? seriesOf(name)[0];
  if (!series) return;
  // Choosing draws the tables afresh, which would take a mark off their rows.
  if (name !== view.name || series !== view.series) view.choose(name, series);
  view.show([numberIn(state, "first") ?? view.whole[0], numberIn(state, "end") ?? view.whole[1]]);
});

// The index of the last value that is at most `value`, or 0.
export function indexAt(sorted: ArrayLike<number>, value: number): number {
  let [low, high] = [0, sorted.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (sorted[middle] <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}
