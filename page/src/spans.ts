// Questions about the spans of a kept step.
import { processLabel, report, type Timeline } from "./data";
import { showSite, siteOfSpan } from "./site";

export const nameOf = (step: Timeline, span: number) => report.texts[step.name[span]];
export const kindOf = (step: Timeline, span: number) => report.texts[step.kind[span]];
export const endOf = (step: Timeline, span: number) => step.start[span] + step.duration[span];
export const isDeviceWork = (step: Timeline, span: number) =>
  ["kernel", "memcpy", "memset"].includes(kindOf(step, span));
export const isStream = (track: string) => /GPU \S+ stream/.test(track);

export function detailsOf(details: number): Map<string, string> {
  const texts = report.details[details].map((at) => report.texts[at]);
  return new Map(texts.flatMap((key, at) => (at % 2 ? [] : [[key, texts[at + 1]] as const])));
}

let searchable: [names: string[], details: string[]] | undefined;

// Looks in names, shapes, modules and lines. Spans that have the name come before those that only mention it.
export function search(steps: Timeline[], text: string): [Timeline, number][] {
  searchable ??= [
    report.texts.map((each) => each.toLowerCase()),
    report.details.map((_, at) => {
      const details = detailsOf(at);
      return [showSite(siteOfSpan(details)), ...details.values()].join("\n").toLowerCase();
    }),
  ];
  const wanted = text.trim().toLowerCase();
  if (!wanted) return [];
  const [named, mentioned] = searchable.map((texts) => texts.map((each) => each.includes(wanted)));
  return steps.flatMap((step) =>
    [...step.name.keys()]
      .filter((span) => named[step.name[span]] || mentioned[step.details[span]])
      .sort((a, b) => Number(named[step.name[b]]) - Number(named[step.name[a]]))
      .map((span): [Timeline, number] => [step, span]),
  );
}

// The nearest op or range around a piece of the device's work, or 0 if its launch is unknown.
export function launcherOf(step: Timeline, span: number): number {
  let above = step.parent[span];
  while (kindOf(step, above) === "runtime" && kindOf(step, step.parent[above]) !== "step")
    above = step.parent[above];
  return kindOf(step, above) === "step" ? 0 : above;
}

export function launchedBy(step: Timeline, op: number): number[] {
  const isBelow = (span: number): boolean =>
    span === op || (step.parent[span] !== span && isBelow(step.parent[span]));
  return [...step.name.keys()].filter((span) => span !== op && isDeviceWork(step, span) && isBelow(span));
}

// The ranks' traces of one step, on the clocks of their hosts.
export function sideBySide(steps: Timeline[]): Timeline {
  const first = Math.min(...steps.map((each) => each.start_unix_us));
  const before = (at: number, size: (step: Timeline) => number) =>
    steps.slice(0, at).reduce((sum, each) => sum + size(each), 0);
  const column = (key: "depth" | "duration" | "self_time" | "name" | "kind" | "details") =>
    steps.flatMap((each) => each[key]);
  const shifted = (key: "track" | "parent" | "start", by: (at: number) => number) =>
    steps.flatMap((each, at) => {
      const offset = by(at);
      return each[key].map((value) => value + offset);
    });
  return {
    ...steps[0],
    folded: before(steps.length, (each) => each.folded),
    tracks: steps.flatMap((each) => each.tracks.map((track) => `${processLabel(each.process)}: ${track}`)),
    track: shifted("track", (at) => before(at, (each) => each.tracks.length)),
    parent: shifted("parent", (at) => before(at, (each) => each.start.length)),
    start: shifted("start", (at) => 1000 * (steps[at].start_unix_us - first)),
    depth: column("depth"),
    duration: column("duration"),
    self_time: column("self_time"),
    name: column("name"),
    kind: column("kind"),
    details: column("details"),
  };
}
