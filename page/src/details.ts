// What the panel beside a timeline says of the chosen span or gap.
import type { Timeline } from "./data";
import { button, type Child, h } from "./dom";
import { bytes, count, duration, moment } from "./format";
import { showSite, siteOfSpan } from "./site";
import { detailsOf, endOf, isDeviceWork, kindOf, launchedBy, launcherOf, nameOf } from "./spans";

const MAX_KERNELS = 12;
const FIRST = new Map([
  ["pytorch.input.shapes", "Shapes"],
  ["pytorch.input.dtypes", "Types"],
  ["pytorch.module.path", "Module"],
  ["pytorch.module.class", "Class"],
]);

type Pair = [string, Child];
type Choose = (span: number) => void;

function withUnit(key: string, value: string): string {
  if (!/^-?\d+$/.test(value)) return value;
  return key.endsWith("_ns") ? duration(Number(value)) : key.endsWith("bytes") ? bytes(Number(value)) : value;
}

const panel = (name: string, kind: string, pairs: Pair[]) => [
  h("h4", {}, name, " ", h("span", { class: "tag" }, kind)),
  h("dl", {}, ...pairs.flatMap(([key, value]) => (value ? [h("dt", {}, key), h("dd", {}, value)] : []))),
];

const link = (step: Timeline, span: number, choose: Choose) =>
  button(nameOf(step, span), () => choose(span), { class: "link" });

export function describeSpan(step: Timeline, span: number, choose: Choose): HTMLElement[] {
  const details = detailsOf(step.details[span]);
  const line = showSite(siteOfSpan(details));
  const first = [...FIRST].map(([key, label]): Pair => [label, details.get(key)]);
  const rest = [...details].filter(([key]) => !FIRST.has(key) && !key.startsWith("code."));
  const launcher = isDeviceWork(step, span) ? launcherOf(step, span) : 0;
  const kernels = kindOf(step, span) === "step" ? [] : launchedBy(step, span);
  const more = kernels.length > MAX_KERNELS && `and ${count(kernels.length - MAX_KERNELS)} more`;
  const links = kernels.slice(0, MAX_KERNELS).map((each) => h("div", {}, link(step, each, choose)));
  return panel(nameOf(step, span), kindOf(step, span), [
    ["Time", `${duration(step.duration[span])}, of which ${duration(step.self_time[span])} is self time`],
    ["Starts at", moment(step.start[span], step.duration[span] / 10)],
    ["Launched by", launcher > 0 && link(step, launcher, choose)],
    ["Launches", links.length > 0 && h("div", {}, ...links, more)],
    ...first,
    ["Line", line],
    ["Stack", details.get("code.stacktrace")],
    ...rest.map(([key, value]): Pair => [key, withUnit(key, value)]),
  ]);
}

export function describeGap(
  step: Timeline,
  [before, after]: [number, number],
  choose: Choose,
): HTMLElement[] {
  const length = step.start[after] - endOf(step, before);
  return panel(step.tracks[step.track[before]], "gap", [
    ["Time", duration(length)],
    ["Starts at", moment(endOf(step, before), length / 10)],
    ["After", link(step, before, choose)],
    ["Before", link(step, after, choose)],
  ]);
}
