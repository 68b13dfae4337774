// One step's spans on a canvas. It draws at most one box for each pixel of a row, however many spans there are.
import { remember } from "./address";
import { report, type Timeline } from "./data";
import { describeGap, describeSpan } from "./details";
import { fill, h, note, onKeys, onResize, surface } from "./dom";
import { count, duration, moment, percent, tickFor } from "./format";
import { endOf, isDeviceWork, isStream, launchedBy, launcherOf } from "./spans";
import { colorOf, INK, onTheme, style } from "./theme";
import { indexAt } from "./view";

const [ROW, GAP, AXIS, LABELS] = [18, 8, 22, 210];

interface Row {
  y: number;
  track: number;
  spans: number[];
  starts: number[];
}

class Viewer {
  readonly canvas = h("canvas", { tabindex: "0", role: "application", "aria-label": "Timeline of the step" });
  readonly details = h("div", { class: "details", "aria-live": "polite", tabindex: "0" });
  private readonly rows: Row[] = [];
  private readonly rowOf: number[] = [];
  private readonly tops: number[] = [];
  private readonly colors: string[];
  private readonly height: number;
  private readonly whole: [number, number];
  private from: number;
  private length: number;
  private selected = 0;
  // The span after the chosen gap, which follows `selected`.
  private gapTo: number | undefined;
  matches: Set<number> | null = null;
  private isDue = false;

  constructor(readonly step: Timeline) {
    const depths = step.tracks.map(() => 0);
    step.track.forEach((track, span) => {
      depths[track] = Math.max(depths[track], step.depth[span] + 1);
    });
    let y = AXIS;
    const firstRows = depths.map((depth, track) => {
      this.tops.push(y);
      for (let row = 0; row < depth; row++, y += ROW) this.rows.push({ y, track, spans: [], starts: [] });
      y += GAP;
      return this.rows.length - depth;
    });
    this.height = y;
    let [least, most] = [0, 1];
    step.start.forEach((start, span) => {
      this.rowOf[span] = firstRows[step.track[span]] + step.depth[span];
      this.rows[this.rowOf[span]].spans.push(span);
      this.rows[this.rowOf[span]].starts.push(start);
      [least, most] = [Math.min(least, start), Math.max(most, start + step.duration[span])];
    });
    this.whole = [least, most - least];
    [this.from, this.length] = this.whole;
    this.colors = step.name.map((name, span) =>
      colorOf(report.texts[step.kind[span]] === "step" ? "other" : report.texts[name]),
    );
    this.listen();
    fill(this.details, ...describeSpan(step, 0, this.follow));
  }

  private readonly follow = (span: number) => {
    this.select(span);
    this.fit();
    this.canvas.focus({ preventScroll: true });
  };

  private get width(): number {
    return Math.max(this.canvas.clientWidth - LABELS, 1);
  }

  private listen(): void {
    const { canvas } = this;
    const shareAt = (event: MouseEvent) => Math.max(event.offsetX - LABELS, 0) / this.width;
    let dragged = 0;
    canvas.addEventListener("pointerdown", (event) => {
      dragged = 0;
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (event.buttons) {
        dragged += Math.abs(event.movementX);
        this.pan(-event.movementX / this.width);
      } else {
        const span = this.spanAt(event);
        canvas.title =
          span === undefined
            ? ""
            : `${report.texts[this.step.name[span]]}, ${duration(this.step.duration[span])}`;
      }
    });
    canvas.addEventListener("click", (event) => {
      const span = this.spanAt(event);
      if (dragged < 4) this.select(span ?? this.spanBefore(event), span === undefined);
    });
    canvas.addEventListener("dblclick", () => this.fit());
    canvas.addEventListener(
      "wheel",
      (event) => {
        // A plain turn of the wheel scrolls the page.
        const zooms = event.ctrlKey || event.metaKey;
        if (zooms) this.zoom(Math.exp(event.deltaY / 200), shareAt(event));
        else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan(event.deltaX / this.width);
        else return;
        event.preventDefault();
      },
      { passive: false },
    );
    const [zoomIn, zoomOut] = [() => this.zoom(0.5, 0.5), () => this.zoom(2, 0.5)];
    onKeys(canvas, {
      w: zoomIn,
      "+": zoomIn,
      s: zoomOut,
      "-": zoomOut,
      a: () => this.pan(-0.1),
      d: () => this.pan(0.1),
      0: () => this.show(...this.whole),
      Enter: () => this.fit(),
      g: () => this.select(this.selected, true),
      ArrowLeft: () => this.move(0, -1),
      ArrowRight: () => this.move(0, 1),
      ArrowUp: () => this.move(-1, 0),
      ArrowDown: () => this.move(1, 0),
    });
    onResize(canvas, () => this.redraw());
  }

  private timeAt({ offsetX }: MouseEvent): number {
    return this.from + ((offsetX - LABELS) / this.width) * this.length;
  }

  private spanBefore(event: MouseEvent): number | undefined {
    const row = this.rows.find(({ y }) => event.offsetY >= y && event.offsetY < y + ROW);
    const time = this.timeAt(event) + this.length / this.width;
    const span = row?.spans[indexAt(row.starts, time)];
    return span !== undefined && event.offsetX >= LABELS && this.step.start[span] <= time ? span : undefined;
  }

  private spanAt(event: MouseEvent): number | undefined {
    const span = this.spanBefore(event);
    return span !== undefined && this.timeAt(event) - this.length / this.width <= endOf(this.step, span)
      ? span
      : undefined;
  }

  // Up is what called or launched it, and down is the first that it called or launched.
  private move(down: number, right: number): void {
    const { step, selected } = this;
    const { spans } = this.rows[this.rowOf[selected]];
    if (right) this.select(spans[spans.indexOf(selected) + right]);
    else if (down < 0)
      this.select(isDeviceWork(step, selected) ? launcherOf(step, selected) : step.parent[selected]);
    else {
      const child = step.parent.findIndex((parent, span) => parent === selected && span !== selected);
      this.select(child >= 0 ? child : launchedBy(step, selected)[0]);
    }
  }

  private get chosen(): [start: number, end: number] {
    const { step, selected, gapTo } = this;
    return gapTo === undefined
      ? [step.start[selected], endOf(step, selected)]
      : [endOf(step, selected), step.start[gapTo]];
  }

  // With `isGap`, it selects the gap after that span.
  select(span: number | undefined, isGap = false): void {
    if (span === undefined || this.rowOf[span] === undefined) return;
    const { y, spans } = this.rows[this.rowOf[span]];
    const next = isGap ? spans[spans.indexOf(span) + 1] : undefined;
    if (isGap && next === undefined) return;
    [this.selected, this.gapTo] = [span, next];
    remember({ span, gap: isGap ? 1 : undefined });
    fill(
      this.details,
      ...(next === undefined
        ? describeSpan(this.step, span, this.follow)
        : describeGap(this.step, [span, next], this.follow)),
    );
    const [start, end] = this.chosen;
    if (start > this.from + this.length || end < this.from) this.show(start - this.length / 2, this.length);
    const frame = this.canvas.parentElement;
    if (frame && (y < frame.scrollTop + AXIS || y + ROW > frame.scrollTop + frame.clientHeight))
      frame.scrollTop = y - 4 * ROW;
    this.redraw();
  }

  fit(): void {
    const [start, end] = this.chosen;
    this.show(start - (end - start), 3 * (end - start));
  }

  private zoom(factor: number, share: number): void {
    this.show(this.from + this.length * share * (1 - factor), this.length * factor);
  }

  private pan(share: number): void {
    this.show(this.from + share * this.length, this.length);
  }

  private show(from: number, length: number): void {
    const [least, most] = this.whole;
    this.length = Math.min(Math.max(length, 100), most);
    this.from = Math.min(Math.max(from, least), least + most - this.length);
    this.redraw();
  }

  redraw(): void {
    if (this.isDue) return;
    this.isDue = true;
    requestAnimationFrame(() => {
      this.isDue = false;
      if (this.canvas.isConnected) this.draw();
    });
  }

  private draw(): void {
    const full = this.canvas.clientWidth;
    const context = surface(this.canvas, full, this.height);
    const scale = this.width / this.length;
    const xOf = (time: number) => Math.min(Math.max(LABELS + (time - this.from) * scale, LABELS), full);
    const tick = tickFor((this.length * 130) / this.width);
    const ticks: number[] = [];
    for (let time = Math.ceil(this.from / tick) * tick; time < this.from + this.length; time += tick)
      ticks.push(time);
    context.fillStyle = style("line");
    for (const time of ticks) context.fillRect(xOf(time), 0, 1, this.height);
    const busy = this.rows.map((row) => this.drawRow(context, row, xOf));
    context.globalAlpha = 1;
    this.tops.forEach((top, track) => {
      const label = this.step.tracks[track];
      const share = busy[this.rows.findIndex((row) => row.track === track)] / this.width;
      context.fillStyle = style("line");
      context.fillRect(0, top - GAP / 2, full, 1);
      context.fillStyle = style("quiet");
      context.fillText(
        isStream(label) ? `${label}, ${percent(share)} busy` : label,
        8,
        top + ROW / 2,
        LABELS - 14,
      );
    });
    const [left, right] = this.chosen.map(xOf);
    Object.assign(context, { strokeStyle: style("text"), lineWidth: 2 });
    context.strokeRect(left, this.rows[this.rowOf[this.selected]].y, Math.max(right - left, 1), ROW - 1);
    // The axis stays in view while the tracks scroll under it.
    const top = this.canvas.parentElement?.scrollTop ?? 0;
    context.fillStyle = style("panel");
    context.fillRect(0, top, full, AXIS - GAP / 2);
    context.fillStyle = style("quiet");
    for (const time of ticks) context.fillText(moment(time, tick), xOf(time) + 4, top + AXIS / 2);
  }

  // Spans narrower than a pixel share it. On a stream, its bar is as high as that pixel is busy.
  // Gives the pixels that are busy.
  private drawRow(
    context: CanvasRenderingContext2D,
    { y, track, spans, starts }: Row,
    xOf: (time: number) => number,
  ): number {
    const { step } = this;
    const [isDevice, dimInk] = [isStream(step.tracks[track]), this.matches ? style("text") : INK];
    let [busy, pixel, covered, shownSpan] = [0, -1, 0, 0];
    const paint = (span: number, left: number, width: number, share: number) => {
      context.globalAlpha = this.matches?.has(span) === false ? 0.25 : 1;
      context.fillStyle = this.colors[span];
      context.fillRect(left, y + (1 - share) * (ROW - 1), width, share * (ROW - 1));
    };
    const flush = () => {
      const isWhole = !isDevice || this.matches?.has(shownSpan);
      if (covered) paint(shownSpan, pixel, 1, isWhole ? 1 : Math.min(Math.max(covered, 1 / ROW), 1));
      covered = 0;
    };
    for (
      let at = indexAt(starts, this.from);
      at < spans.length && starts[at] <= this.from + this.length;
      at++
    ) {
      const span = spans[at];
      const [left, right] = [xOf(starts[at]), xOf(endOf(step, span))];
      busy += right - left;
      if (right - left < 1) {
        if (Math.floor(left) !== pixel) flush();
        if (!covered || this.matches?.has(span)) shownSpan = span;
        [pixel, covered] = [Math.floor(left), covered + right - left];
        continue;
      }
      paint(span, left, right - left - (right - left > 4 ? 0.5 : 0), 1);
      if (right - left > 24) {
        Object.assign(context, {
          globalAlpha: 1,
          fillStyle: this.matches?.has(span) === false ? dimInk : INK,
        });
        context.fillText(
          report.texts[step.name[span]].slice(0, (right - left - 6) / 6),
          left + 3,
          y + ROW / 2,
          right - left - 6,
        );
      }
    }
    flush();
    return busy;
  }
}

let shown: Viewer | undefined;
onTheme(() => shown?.redraw());

export const shownTimeline = () => shown?.step;

export function reveal(span: number, isGap: boolean): void {
  shown?.select(span, isGap);
  shown?.fit();
}

export function highlight(spans: number[] | null): void {
  if (!shown) return;
  shown.matches = spans && new Set(spans);
  shown.redraw();
}

export function timelineOf(step: Timeline): HTMLElement {
  const viewer = new Viewer(step);
  shown = viewer;
  const frame = h("div", { class: "scroll" }, viewer.canvas);
  frame.addEventListener("scroll", () => viewer.redraw());
  const folded = step.folded
    ? `, and ${count(step.folded)} short ones that were folded into their parents`
    : "";
  return h(
    "div",
    {},
    note(`${count(step.start.length)} spans${folded}.`),
    h("div", { class: "timeline" }, frame, viewer.details),
    note(
      "Drag to pan, and hold Ctrl while scrolling to zoom. Keys: W and S zoom, A and D pan, arrows choose a span, G the gap after it, Enter zooms to it, 0 shows all. A click chooses a span or a gap.",
    ),
  );
}
