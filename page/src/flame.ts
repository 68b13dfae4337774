// The profile by line: of the steps that the charts show, and of the whole run. A graph is made of buttons, since it
// has few frames.
import { type Flame, processLabel, type Range, report, type Stretch } from "./data";
import { button, empty, fill, h, note, section } from "./dom";
import { duration, percent, steps } from "./format";
import { type MaybeSite, type Site, showSite, siteKey, wholeFunction } from "./site";
import { colorOf } from "./theme";
import { view } from "./view";

const LEAST_SHARE = 0.002;

interface Frame {
  key: string;
  name: string;
  color: string;
  // In microseconds, with its children.
  time: number;
  parent?: Frame;
  children: Map<string, Frame>;
}

interface Trees {
  steps: Frame;
  stepCount: number;
  // Other threads run beside the steps, so their time is no part of the steps'.
  threads: Frame;
}

type Name = Pick<Frame, "key" | "name">;

interface Canvas {
  graph: HTMLElement;
  status: HTMLElement;
}

const newCanvas = (kind: string): Canvas => ({
  graph: h("div", { class: kind }),
  status: h("p", { class: "quiet", role: "status" }),
});

const ofPhase = (phase: string): Name => ({ key: `phase ${phase}`, name: phase || "unknown phase" });
const ofThread = (thread: string): Name => ({
  key: `thread ${thread}`,
  name: `thread ${thread}, holding the GIL`,
});
const ofSite = (site: Site): Name => ({ key: siteKey(site), name: showSite(site) });
const framesOf = (site: MaybeSite, librarySite: MaybeSite): Name[] =>
  [site?.line && wholeFunction(site), site, librarySite].flatMap((own) => (own ? [ofSite(own)] : []));
const rootCalled = (name: string): Frame => ({
  key: "root",
  name,
  color: colorOf("other"),
  time: 0,
  children: new Map(),
});

// The key of the site's frame, or else of the phase's. A `DataLoader`'s worker has lines that no step has.
export function frameFor({ places }: Flame, site: MaybeSite, phase: string): string | undefined {
  if (site && places.some(([, , own]) => siteKey(own) === siteKey(site))) return siteKey(site);
  return places.some(([thread, own]) => !thread && own === phase) ? ofPhase(phase).key : undefined;
}

// The widest stretches that lie in the range, and the narrowest at its ends.
function covering(stretch: Stretch, range: Range): Stretch[] {
  const [first, last, , , parts] = stretch;
  if (last < range[0] || first >= range[1]) return [];
  const isInside = first >= range[0] && last < range[1];
  return isInside || !parts.length ? [stretch] : parts.flatMap((part) => covering(part, range));
}

function add(root: Frame, path: Name[], time: number): void {
  let frame = root;
  root.time += time;
  for (const { key, name } of path) {
    const child = frame.children.get(key) ?? {
      key,
      name,
      color: frame === root ? colorOf(name) : frame.color,
      time: 0,
      parent: frame,
      children: new Map(),
    };
    frame.children.set(key, child);
    child.time += time;
    frame = child;
  }
}

function treesOf({ places }: Flame, stretches: Stretch[]): Trees {
  const root = rootCalled(steps(stretches[0][0], Math.max(...stretches.map(([, last]) => last))));
  const threads = rootCalled("other threads");
  for (const [place, time] of stretches.flatMap(([, , , times]) => times)) {
    const [thread, phase, site, librarySite] = places[place];
    const lines = framesOf(site, librarySite);
    if (thread) add(threads, [ofThread(thread), ...lines], time);
    else add(root, [ofPhase(phase), ...lines], time);
  }
  return {
    steps: root,
    stepCount: stretches.reduce((sum, [, , count]) => sum + count, 0),
    threads,
  };
}

function draw(canvas: Canvas, trees: Trees, focus = trees.steps, takesFocus = false): void {
  const { graph, status } = canvas;
  const { steps: root, stepCount, threads } = trees;
  const label = ({ name, time }: Frame) => {
    const perStep = stepCount > 1 ? `, ${duration((1000 * time) / stepCount)} a step` : "";
    return `${name}: ${duration(1000 * time)}, ${percent(time / root.time)}${perStep}`;
  };
  const bar = (frame: Frame) => {
    // A click on the widened threads leads back to the steps.
    const next = frame === threads && focus === threads ? root : frame;
    const element = button(frame.name, () => draw(canvas, trees, next, true), {
      title: label(frame),
      "aria-label": label(frame),
    });
    element.style.background = frame.color;
    element.dataset.key = frame.key;
    element.classList.toggle("marked", frame.key === view.frame);
    for (const event of ["pointerenter", "focus"]) {
      element.addEventListener(event, () => {
        status.textContent = label(frame);
      });
    }
    return element;
  };
  const box = (frame: Frame, whole: number): HTMLElement => {
    const children = [...frame.children.values()]
      .filter((each) => each.time >= LEAST_SHARE * focus.time)
      .sort((a, b) => b.time - a.time);
    const element = h(
      "div",
      {},
      bar(frame),
      h("div", { class: "row" }, ...children.map((each) => box(each, frame.time))),
    );
    element.style.width = `${100 * Math.min(frame.time / whole, 1)}%`;
    return element;
  };
  const above: Frame[] = [];
  for (let frame = focus.parent; frame; frame = frame.parent) above.unshift(frame);
  const shown = box(focus, focus.time);
  const showsThreads = focus === root && threads.time >= LEAST_SHARE * root.time;
  fill(
    graph,
    ...above.map(bar),
    shown,
    showsThreads && note("Other threads while they held the GIL, on the same scale:"),
    showsThreads && box(threads, root.time),
  );
  status.textContent = label(focus);
  if (takesFocus) shown.querySelector("button")?.focus();
}

// Marks the site's frame within that part, or else the part's own.
export function showInWholeRun(part: string, site: MaybeSite): void {
  const frames = [...document.querySelectorAll<HTMLElement>(".run-flame button")];
  const ofPart = frames.find((frame) => frame.dataset.key === `part ${part}`);
  const ofLine = frames.find(
    (frame) => frame.dataset.key === siteKey(site) && ofPart?.parentElement?.contains(frame),
  );
  const shown = ofLine ?? ofPart;
  for (const frame of frames) frame.classList.toggle("marked", frame === shown);
  shown?.focus();
}

export function wholeRunSection(): HTMLElement | false {
  const { run_ns: parts, run_lines: lines } = report.summary;
  if (!Object.keys(lines).length) return false;
  const root = rootCalled("the whole run");
  for (const [part, time] of Object.entries(parts)) {
    const ofPart = { key: `part ${part}`, name: part.replaceAll("_", " ") };
    let left = time;
    for (const { site, library_site: librarySite, phase, ns } of lines[part] ?? []) {
      const phases = phase === part || phase === "other" ? [] : [ofPhase(phase)];
      add(root, [ofPart, ...phases, ...framesOf(site, librarySite)], ns / 1000);
      left -= ns;
    }
    add(root, [ofPart], Math.max(left, 0) / 1000);
  }
  const canvas = newCanvas("run-flame");
  draw(canvas, { steps: root, stepCount: 1, threads: rootCalled("") });
  return section(
    "whole-run",
    "The whole run",
    note(
      "A process's mean time in each part of the run, with the costliest lines outside steps. Clocks give the parts, and stack samples divide them. The frame named import is the time until torch had been imported.",
    ),
    canvas.graph,
    canvas.status,
  );
}

export function flameSection(): HTMLElement {
  const { graph, status } = newCanvas("flame");
  const update = () => {
    const { series, range } = view;
    const stretches = series?.flame ? covering(series.flame.whole, range) : [];
    const trees = series?.flame && stretches.length > 0 && treesOf(series.flame, stretches);
    if (trees && trees.steps.time > 0) {
      if (report.processes.length > 1) trees.steps.name += ` on ${processLabel(series.process)}`;
      return draw({ graph, status }, trees);
    }
    status.textContent = "";
    fill(graph, empty("No line is known for these steps."));
  };
  view.on(update);
  update();
  return section(
    "python",
    "Python time",
    note(
      "The time of the steps that the charts show: the phase, your innermost function and its line, and the library's line under it. Clocks give the phases, and recorded ops and stack samples divide them. What nothing divides is left as the phase's own width. Backward ops count at their forward ops' lines. Click a frame to widen it.",
    ),
    graph,
    status,
  );
}
