// Ranks against steps. Ranks take each step together, so a late one shows in its own work, and not in step time.
import { LEFT, RIGHT } from "./charts";
import { processLabel, type Series, seriesOf } from "./data";
import { choice, h, note, onKeys, onResize, section, surface } from "./dom";
import { count, duration, steps, tickFor } from "./format";
import { onTheme, style } from "./theme";
import { indexAt, view } from "./view";

const waiting = (series: Series, at: number) => series.phases.collective?.[at] ?? 0;
const MEASURES: [string, (series: Series, at: number) => number][] = [
  ["Own work", (series, at) => series.time[at] - waiting(series, at)],
  ["Waiting for other ranks", waiting],
  ["Step time", (series, at) => series.time[at]],
];
const CELL = 4;

const canvas = h("canvas", {
  tabindex: "0",
  role: "application",
  "aria-label": "Heat map of ranks against steps",
});
const [status, low, high] = [h("span", { class: "quiet grow", role: "status" }), h("span"), h("span")];
let measure = MEASURES[0][1];
// The step that the keyboard is at.
let cursor: number | undefined;

const rowsOf = () => seriesOf(view.name).toSorted((a, b) => a.process - b.process);
const rowHeight = (rows: number) => Math.max(Math.min(Math.floor(384 / rows), 28), 3);

// The mean of a stretch of steps. Some ranks have finer points than others, and their highest would look late.
function valueIn(series: Series, first: number, end: number): number | undefined {
  const { numbers, time } = series;
  let [sum, counted] = [0, 0];
  for (let at = indexAt(numbers, first); at < time.length && numbers[at] < end; at++) {
    const within = Math.max(Math.min(numbers[at + 1], end) - Math.max(numbers[at], first), 0);
    sum += within * measure(series, at);
    counted += within;
  }
  return counted ? sum / counted : undefined;
}

function draw(): void {
  const rows = rowsOf();
  const [width, height] = [canvas.clientWidth - LEFT - RIGHT, rowHeight(Math.max(rows.length, 1))];
  const context = surface(canvas, canvas.clientWidth, rows.length * height + 26);
  if (!rows.length) return;
  const [first, end] = view.range;
  const columns = Math.max(Math.min(Math.floor(width / CELL), end - first), 1);
  const edge = (column: number) => first + Math.round((column * (end - first)) / columns);
  const xOf = (step: number) => Math.round(LEFT + ((step - first) / (end - first)) * width);
  const cells = rows.map((series) =>
    Array.from({ length: columns }, (_, at) => valueIn(series, edge(at), edge(at + 1))),
  );
  const sorted = Float64Array.from(cells.flat().filter((each) => each !== undefined)).sort();
  const least = sorted[0] ?? 0;
  // A narrow scale would make noise look like a difference.
  const most = Math.max(sorted[Math.floor(0.995 * (sorted.length - 1))] ?? 0, 1.5 * least, 1);
  [low.textContent, high.textContent] = [duration(1000 * least), `${duration(1000 * most)} or more`];
  const [heat, quiet, text] = [style("heat"), style("quiet"), style("text")];
  cells.forEach((values, row) => {
    context.fillStyle = heat;
    values.forEach((value, at) => {
      if (value === undefined) return;
      context.globalAlpha = 0.06 + 0.94 * Math.min((value - least) / (most - least), 1);
      context.fillRect(
        xOf(edge(at)),
        4 + row * height,
        xOf(edge(at + 1)) - xOf(edge(at)),
        height - Number(height > 4),
      );
    });
  });
  Object.assign(context, { globalAlpha: 1, textAlign: "right" });
  const chosen = rows.indexOf(view.series as Series);
  const every = Math.ceil(16 / height);
  rows.forEach((series, row) => {
    if (row !== chosen && (row % every || Math.abs(row - chosen) < every)) return;
    context.fillStyle = row === chosen ? text : quiet;
    context.fillText(
      `${processLabel(series.process)}${row === chosen ? " ▸" : ""}`,
      LEFT - 4,
      4 + (row + 0.5) * height,
      LEFT - 6,
    );
  });
  Object.assign(context, { fillStyle: quiet, textAlign: "center" });
  const tick = Math.max(tickFor(((end - first) * 80) / width), 1);
  for (let step = Math.ceil(first / tick) * tick; step < end; step += tick) {
    context.fillRect(xOf(step), rows.length * height + 4, 1, 4);
    context.fillText(count(step), xOf(step), rows.length * height + 16);
  }
  Object.assign(context, { strokeStyle: style("accent"), lineWidth: 2 });
  const [from, to] = cursor === undefined ? (view.marked ?? [first, end]) : [cursor, cursor + 1];
  const [left, right] = [xOf(Math.max(from, first)), xOf(Math.min(to, end))];
  if (chosen >= 0 && right >= left)
    context.strokeRect(left, 4 + chosen * height, Math.max(right - left, 2), height);
}

function readOut(series: Series | undefined, step: number | undefined): void {
  const value = series && step !== undefined ? valueIn(series, step, step + 1) : undefined;
  status.textContent =
    series && step !== undefined && value !== undefined
      ? `${processLabel(series.process)}, near ${steps(step, 0)}: ${duration(1000 * value)}`
      : view.series
        ? `The charts show ${processLabel(view.series.process)}`
        : "";
}

function update(): void {
  if (cursor !== undefined && (cursor < view.range[0] || cursor >= view.range[1])) cursor = undefined;
  draw();
  readOut(view.series, cursor);
}

function moveCursor(by: number): void {
  const [first, end] = view.range;
  const stride = Math.ceil(((end - first) * CELL) / (canvas.clientWidth - LEFT - RIGHT));
  cursor = Math.min(
    Math.max(cursor === undefined ? (view.marked?.[0] ?? first) : cursor + by * stride, first),
    end - 1,
  );
  update();
}

function rowAt({ offsetY }: MouseEvent): Series | undefined {
  const rows = rowsOf();
  return rows[Math.floor((offsetY - 4) / rowHeight(rows.length))];
}

function choose(series: Series | undefined): void {
  if (series) view.choose(view.name, series);
}

export function heatmapSection(): HTMLElement {
  const move = (by: number) => choose(rowsOf()[rowsOf().indexOf(view.series as Series) + by]);
  onKeys(canvas, {
    ArrowUp: () => move(-1),
    ArrowDown: () => move(1),
    ArrowLeft: () => moveCursor(-1),
    ArrowRight: () => moveCursor(1),
  });
  canvas.addEventListener("pointerleave", update);
  canvas.addEventListener("click", (event) => choose(rowAt(event)));
  canvas.addEventListener("pointermove", (event) => {
    const [series, [first, end]] = [rowAt(event), view.range];
    const step = Math.floor(
      first + ((event.offsetX - LEFT) / (canvas.clientWidth - LEFT - RIGHT)) * (end - first),
    );
    readOut(series, step);
  });
  view.on(update);
  onTheme(draw);
  onResize(canvas, draw);
  // Format 1 stored no phases for each step.
  const measures = view.series && Object.keys(view.series.phases).length ? MEASURES : MEASURES.slice(-1);
  measure = measures[0][1];
  const choices = choice(
    "Colour by",
    measures.map(([label]) => label),
    0,
    (at) => {
      measure = measures[at][1];
      update();
    },
  );
  return section(
    "ranks",
    "Ranks",
    h("div", { class: "controls" }, choices, status, h("span", { class: "scale quiet" }, low, h("i"), high)),
    canvas,
    note(
      "A rank that the others wait for has the most own work. Click a row to show it in the charts. The up and down arrows do that too, and left and right read its cells.",
    ),
  );
}
