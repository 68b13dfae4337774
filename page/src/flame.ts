// Python's time in the steps that the charts show. It is made of buttons, since it has few frames.
import { processLabel, report } from "./data";
import { button, empty, fill, h, note, section } from "./dom";
import { duration, percent, steps } from "./format";
import { colorOf } from "./theme";
import { view } from "./view";

const LEAST_SHARE = 0.002;

interface Frame {
  name: string;
  color: string;
  time: number;
  parent?: Frame;
  children: Map<string, Frame>;
}

const graph = h("div", { class: "flame" });
const status = h("p", { class: "quiet", role: "status" });

// A site is as in `train.py:12 in main`.
const functionOf = (site: string) => site.replace(/^(.*):\d+ in (.*)$/s, "$2 ($1)");

function tree(): Frame {
  const root: Frame = { name: "", color: colorOf("other"), time: 0, children: new Map() };
  const { series, range } = view;
  const within = series?.stretches.filter(([first, last]) => last >= range[0] && first < range[1]) ?? [];
  if (!series || !within.length) return root;
  root.name = steps(within[0][0], within[within.length - 1][1]);
  for (const [place, time] of within.flatMap((each) => each[2])) {
    const [thread, phase, site, inner] = series.places[place];
    const path = [
      thread ? `thread ${thread}, holding the GIL` : phase || "older steps",
      functionOf(site),
      site,
      inner !== site && inner,
    ];
    let frame = root;
    root.time += time;
    for (const name of path.filter((each): each is string => Boolean(each))) {
      const child = frame.children.get(name) ?? {
        name,
        color: frame === root ? colorOf(name) : frame.color,
        time: 0,
        parent: frame,
        children: new Map(),
      };
      frame.children.set(name, child);
      child.time += time;
      frame = child;
    }
  }
  return root;
}

function draw(root: Frame, focus = root, takesFocus = false): void {
  const label = (frame: Frame) =>
    `${frame.name}: ${duration(1000 * frame.time)}, ${percent(frame.time / root.time)}`;
  const bar = (frame: Frame) => {
    const element = button(frame.name, () => draw(root, frame, true), {
      title: label(frame),
      "aria-label": label(frame),
    });
    element.style.background = frame.color;
    element.classList.toggle("marked", frame.name === view.site);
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
    element.style.width = `${(100 * frame.time) / whole}%`;
    return element;
  };
  const above: Frame[] = [];
  for (let frame = focus.parent; frame; frame = frame.parent) above.unshift(frame);
  const shown = box(focus, focus.time);
  fill(graph, ...above.map(bar), shown);
  status.textContent = label(focus);
  if (takesFocus) shown.querySelector("button")?.focus();
}

export function flameSection(): HTMLElement {
  const update = () => {
    const root = tree();
    if (view.series && report.processes.length > 1) root.name += ` on ${processLabel(view.series.process)}`;
    if (root.time) return draw(root);
    status.textContent = "";
    fill(graph, empty("No stack was sampled in these steps. A short step may get none."));
  };
  view.on(update);
  update();
  return section(
    "python",
    "Python time",
    note(
      "Stack samples of the steps that the charts show: the phase, your innermost function and its line, and the library's line under it. Click a frame to widen it.",
    ),
    graph,
    status,
  );
}
