// Step time by phase, memory and the host's waits, on one axis of step numbers.
import uPlot from "uplot";
import { navigate } from "./address";
import { type Columns, processLabel, type Range, report, type Series, seriesOf } from "./data";
import { button, choice, empty, figure, fill, h, note, onKeys, onResize, section } from "./dom";
import { bytes, count, duration, steps } from "./format";
import { type Kept, kept, open } from "./kept";
import { colorOf, onTheme, style } from "./theme";
import { indexAt, view } from "./view";

// The heat map uses these too, so that its columns lie under the charts' steps.
export const [LEFT, RIGHT] = [84, 32];
const MARK = 14;
const DOUBLE_CLICK_MS = 350;
const PHASE_ORDER = ["forward", "no_grad", "prefill", "decode", "backward", "optimizer"];
const WAITS = new Map([
  ["core", "for a core"],
  ["quota", "for the quota"],
  ["gil", "for the GIL"],
]);
const time = (microseconds: number) => duration(1000 * microseconds);

const memory = (kibibytes: number) => bytes(1024 * kibibytes);

interface Line {
  label: string;
  color: string;
  values: number[];
  stacks: boolean;
}

const frame = h("div", {
  class: "charts",
  tabindex: "0",
  role: "application",
  "aria-label": "Charts of the steps",
});
let plots: uPlot[] = [];
let fitsUsual = false;
// The point that the keyboard is at.
let cursor: number | undefined;
const readout = h("p", { class: "readout", "aria-live": "polite" });

const linesOf = (columns: Columns, stacks: boolean, label = (key: string) => key): Line[] =>
  Object.entries(columns).map(([key, values]) => ({
    label: label(key),
    color: colorOf(key),
    values,
    stacks,
  }));

function marksOf({ process }: Series): Kept[] {
  const { rank } = report.processes[process];
  return kept.filter(
    (each) =>
      each.name === view.name && (each.process === undefined ? each.rank === rank : each.process === process),
  );
}

function drawMarks(plot: uPlot, marks: Kept[]): void {
  const { ctx: context, bbox: box } = plot;
  const size = 5 * devicePixelRatio;
  const [usual, slow] = [style("quiet"), style("bad")];
  for (const mark of marks.toReversed()) {
    const x = plot.valToPos(mark.number + 0.5, "x", true);
    if (x >= box.left && x <= box.left + box.width) {
      context.fillStyle = mark.incident ? slow : usual;
      context.fill(new Path2D(`M${x - size} ${box.top}h${2 * size}l${-size} ${1.8 * size}z`));
    }
  }
}

// The steps that a finding names, and the bars that go beyond the axis.
function drawOver(plot: uPlot, series: Series, tops: number[]): void {
  const { ctx: context, bbox: box } = plot;
  const xOf = (step: number) =>
    Math.min(Math.max(plot.valToPos(step, "x", true), box.left), box.left + box.width);
  context.save();
  Object.assign(context, {
    fillStyle: style("text"),
    font: `${11 * devicePixelRatio}px system-ui`,
    textAlign: "left",
    textBaseline: "top",
  });
  let labelledTo = 0;
  tops.forEach((top, at) => {
    const [left, right] = [xOf(series.numbers[at]), xOf(series.numbers[at + 1])];
    if (top <= (plot.scales.y.max ?? 0) || right === left) return;
    context.fillRect(left - 1, box.top + 14 * devicePixelRatio, right - left + 2, 2 * devicePixelRatio);
    if (left < labelledTo) return;
    context.fillText(`↑ ${time(top)}`, right + 3, box.top + 10 * devicePixelRatio);
    labelledTo = right + 70 * devicePixelRatio;
  });
  if (view.marked) {
    const [left, right] = view.marked.map(xOf);
    Object.assign(context, { fillStyle: style("accent"), strokeStyle: style("accent"), lineWidth: 2 });
    context.strokeRect(left, box.top, Math.max(right - left, 2), box.height);
    context.globalAlpha = 0.1;
    context.fillRect(left, box.top, right - left, box.height);
  }
  context.restore();
}

const valuesIn = ({ numbers }: Series, values: number[], [first, end]: Range) =>
  values.filter((_, at) => numbers[at + 1] > first && numbers[at] < end).sort((a, b) => a - b);

const quantile = (sorted: number[], share: number) => sorted[Math.round(share * (sorted.length - 1))] ?? 0;

// A spike elsewhere must not flatten the steps that a finding names.
function limitOf(series: Series): number {
  const usual = 2 * quantile(valuesIn(series, series.time, view.range), 0.9);
  const marked = view.marked ? valuesIn(series, series.longest, view.marked) : [];
  if (view.markedIsLasting && marked.length) return 1.5 * Math.max(quantile(marked, 0.9), usual / 2);
  return fitsUsual ? usual : Infinity;
}

function markAt(plot: uPlot, marks: Kept[], x: number): Kept | undefined {
  const reach = Math.max(MARK / 2, (plot.valToPos(1, "x") - plot.valToPos(0, "x")) / 2);
  const distance = (mark: Kept) => Math.abs(plot.valToPos(mark.number + 0.5, "x") - x);
  const near = marks.filter((mark) => distance(mark) <= reach).sort((a, b) => distance(a) - distance(b));
  return near.find((mark) => mark.incident) ?? near[0];
}

function chart(
  title: string,
  series: Series,
  lines: Line[],
  height: number,
  format: (value: number) => string,
  marks?: Kept[],
): uPlot {
  let below = series.time.map(() => 0);
  const tops = lines.map((line) => {
    if (line.stacks) below = below.map((sum, at) => sum + line.values[at]);
    return line.stacks ? below : line.values;
  });
  // Each area is drawn from zero, so the highest comes first. The last point is repeated to give it a width.
  const order = [...lines.keys()].reverse();
  const axis = {
    stroke: style("quiet"),
    grid: { stroke: style("line"), width: 1 },
    ticks: { show: false },
    font: "11px system-ui, sans-serif",
  };
  const last = series.time.length - 1;
  const plot = new uPlot(
    {
      width: frame.clientWidth,
      height,
      padding: [6, RIGHT, 0, 0],
      scales: {
        x: { time: false, range: () => view.range },
        y: {
          range: (_plot, _least, most) => [0, Math.min(1.12 * most, marks ? limitOf(series) : Infinity) || 1],
        },
      },
      axes: [
        {
          ...axis,
          size: 26,
          incrs: [1, 2, 5]
            .flatMap((each) => [...Array(16).keys()].map((power) => each * 10 ** power))
            .sort((a, b) => a - b),
          space: 80,
        },
        {
          ...axis,
          size: LEFT,
          values: (_plot, ticks) => ticks.map(format),
          space: 24,
          ...(format === memory && { incrs: [...Array(40).keys()].map((power) => 2 ** power) }),
        },
      ],
      cursor: {
        y: false,
        points: { show: false },
        sync: { key: "steps", filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
        drag: { x: true, y: false, setScale: false },
        dataIdx: (own, _series, _nearest) =>
          Math.min(indexAt(series.numbers, own.posToVal(own.cursor.left ?? 0, "x")), last),
        bind: { dblclick: () => null },
      },
      series: [
        {
          label: title,
          value: (_plot, _value, _series, at) =>
            at === null ? "" : steps(series.numbers[at], series.numbers[at + 1] - 1),
        },
        ...order.map((at): uPlot.Series => {
          const { label, color, values, stacks } = lines[at];
          return {
            label,
            stroke: color,
            fill: stacks ? color : undefined,
            width: stacks ? 0 : 1.25,
            paths: uPlot.paths.stepped?.({ align: 1 }),
            points: { show: false },
            value: (_plot, _value, _series, point) => (point === null ? "" : format(values[point])),
          };
        }),
      ],
      hooks: {
        setSelect: [
          (own) => {
            const { left, width } = own.select;
            own.setSelect({ left: 0, width: 0, top: 0, height: 0 }, false);
            if (width > 4) view.show([own.posToVal(left, "x"), own.posToVal(left + width, "x")]);
          },
        ],
        draw: [
          (own) => drawOver(own, series, marks ? series.longest : []),
          (own) => marks && drawMarks(own, marks),
        ],
      },
    },
    [series.numbers, ...order.map((at) => [...tops[at], tops[at][last]])],
    frame,
  );
  plot.over.addEventListener("dblclick", () => view.show(view.whole));
  if (marks) openMarksOnClick(plot, marks);
  return plot;
}

function openMarksOnClick(plot: uPlot, marks: Kept[]): void {
  let [pressedAt, due] = [0, 0];
  plot.over.addEventListener("dblclick", () => clearTimeout(due));
  plot.over.addEventListener("pointerdown", (event) => {
    pressedAt = event.clientX;
  });
  plot.over.addEventListener("pointermove", (event) => {
    plot.over.style.cursor = markAt(plot, marks, event.offsetX) ? "pointer" : "";
  });
  plot.over.addEventListener("pointerup", (event) => {
    const mark = Math.abs(event.clientX - pressedAt) <= 4 && markAt(plot, marks, event.offsetX);
    clearTimeout(due);
    // It may yet become a double click, which only zooms out.
    if (mark && event.button === 0) due = setTimeout(() => navigate(() => open(mark)), DOUBLE_CLICK_MS);
  });
}

function drawCharts(): void {
  for (const plot of plots) plot.destroy();
  plots = [];
  const { series } = view;
  fill(frame, !series && empty("No step of this name has ended after start-up."));
  if (!series) return;
  const place = ({ label }: Line) => PHASE_ORDER.indexOf(label) + 1 || Infinity;
  const phases = linesOf(series.phases, true).sort((a, b) => place(a) - place(b) || 0);
  if (!phases.length)
    phases.push({
      label: series.is_longest ? "longest step" : "step",
      color: colorOf("forward"),
      values: series.time,
      stacks: true,
    });
  if (series.steps_a_point > 1 && !series.is_longest)
    phases.push({ label: "longest", color: style("faint"), values: series.longest, stacks: false });
  plots.push(chart("Step time", series, phases, 240, time, marksOf(series)));
  const others: [string, Line[], (value: number) => string][] = [
    ["Memory", linesOf(series.memory, false), memory],
    ["Host's waits", linesOf(series.waits, true, (key) => WAITS.get(key) ?? key), time],
  ];
  for (const [title, lines, format] of others)
    if (lines.length) plots.push(chart(title, series, lines, 100, format));
}

// Moves the charts' cursor by one point, and says what is there.
function readNext(by: number): void {
  const { series, range } = view;
  if (!series) return;
  const { numbers, phases, memory: sizes } = series;
  const [first, last] = [range[0], range[1] - 1].map((step) =>
    Math.min(indexAt(numbers, step), series.time.length - 1),
  );
  const start = view.marked ? indexAt(numbers, view.marked[0]) : first;
  const at = Math.min(Math.max(cursor === undefined ? start : cursor + by, first), last);
  cursor = at;
  for (const plot of plots)
    plot.setCursor({ left: plot.valToPos((numbers[at] + numbers[at + 1]) / 2, "x"), top: 1 });
  const values = (columns: Columns, format: (value: number) => string) =>
    Object.entries(columns).flatMap(([name, column]) =>
      column[at] ? [`${name} ${format(column[at])}`] : [],
    );
  const parts = [time(series.time[at]), ...values(phases, time), ...values(sizes, memory)];
  readout.textContent = `${steps(numbers[at], numbers[at + 1] - 1)}: ${parts.join(", ")}`;
}

function figures(): HTMLElement[] {
  const { series, range, whole } = view;
  if (series && (range[0] > whole[0] || range[1] < whole[1])) {
    const times = valuesIn(series, series.time, range);
    const of = series.steps_a_point > 1 ? " of points" : "";
    return [
      figure("Steps in view", count(range[1] - range[0])),
      figure(`Median${of}`, time(quantile(times, 0.5))),
      figure(`p90${of}`, time(quantile(times, 0.9))),
      figure("Longest", time(quantile(valuesIn(series, series.longest, range), 1))),
    ];
  }
  const own = report.summary.steps.find((each) => each.name === view.name);
  if (!own) return [];
  const { percentiles_ns: times, time_to_first_token_ns: first, time_per_output_token_ns: further } = own;
  const shown = {
    Median: times.p50,
    p90: times.p90,
    p99: times.p99,
    Longest: times.max,
    "First token, median": first.p50,
    "Further token, median": further.p50,
  };
  return [
    figure(report.processes.length > 1 ? "Steps, with times of all ranks" : "Steps", count(own.count)),
    ...Object.entries(shown).flatMap(([label, value]) => (value ? [figure(label, duration(value))] : [])),
  ];
}

export function chartsSection(): HTMLElement {
  const names = report.summary.steps.map((each) => each.name);
  const [numbers, processes, shown] = [
    h("dl", { class: "figures" }),
    h("span"),
    h("span", { class: "quiet grow", role: "status" }),
  ];
  const nameChoice = choice("Steps named", names, 0, (at) => view.choose(names[at]));
  const fit = h("input", { type: "checkbox" });
  fit.addEventListener("change", () => {
    fitsUsual = fit.checked;
    drawCharts();
  });
  let offered = "";
  const update = (change: string) => {
    const marked = view.marked ? `, with ${steps(view.marked[0], view.marked[1] - 1)} marked` : "";
    shown.textContent = view.series ? `Showing ${steps(view.range[0], view.range[1] - 1)}${marked}` : "";
    const ended = report.summary.incidents.find(
      (each) => each.kind !== "slow" && each.step_name === view.name && each.number === view.marked?.[0],
    );
    [cursor, readout.textContent] = [
      undefined,
      ended ? `Step ${count(ended.number)}: ${ended.explanation}` : "",
    ];
    fill(numbers, ...figures());
    if (change === "range") {
      for (const plot of plots) plot.setScale("x", { min: view.range[0], max: view.range[1] });
      return;
    }
    const all = seriesOf(view.name);
    // The list is rebuilt only for another name, so that it keeps the keyboard's focus.
    if (offered !== view.name)
      fill(
        processes,
        all.length > 1 &&
          choice(
            "Process",
            all.map((each) => processLabel(each.process)),
            0,
            (at) => view.choose(view.name, all[at]),
          ),
      );
    offered = view.name;
    for (const [label, at] of [
      [nameChoice, names.indexOf(view.name)],
      [processes, all.indexOf(view.series as Series)],
    ] as const) {
      const select = label.querySelector("select");
      if (select) select.selectedIndex = at;
    }
    drawCharts();
  };
  view.on(update);
  onTheme(drawCharts);
  onResize(frame, () => update("series"));
  const [zoomIn, zoomOut, showAll] = [() => view.zoom(0.5), () => view.zoom(2), () => view.show(view.whole)];
  onKeys(frame, {
    "+": zoomIn,
    "=": zoomIn,
    "-": zoomOut,
    0: showAll,
    ",": () => readNext(-1),
    ".": () => readNext(1),
    ArrowLeft: () => view.pan(-0.2),
    ArrowRight: () => view.pan(0.2),
  });
  return section(
    "steps",
    "Steps",
    numbers,
    h(
      "div",
      { class: "controls" },
      names.length > 1 && nameChoice,
      processes,
      shown,
      h("label", {}, fit, "Fit usual steps"),
      button("Zoom in", zoomIn),
      button("Zoom out", zoomOut),
      button("Show all", showAll),
    ),
    readout,
    frame,
    note(
      "Drag across a chart to zoom, or use +, −, 0 and the arrow keys. Comma and full stop read the steps one by one. A triangle marks a kept step, and is red for a slow or failed one: click it for its timeline. Start-up, evaluation and checkpoints are left out.",
    ),
  );
}
