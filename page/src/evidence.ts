// Where the page shows what a finding says.
import { type Finding, report, seriesOf, type Timeline } from "./data";
import { goTo, mark } from "./dom";
import { steps } from "./format";
import { kept, open } from "./kept";
import { detailsOf, endOf, isStream, kindOf, lineIn, nameOf } from "./spans";
import { view } from "./view";

export interface Evidence {
  label: string;
  show: () => void;
}

const OF_SPANS = ["gpu_idle", "gpu_sync", "exposed_communication", "pageable_copy", "tensor_cores", "waste"];
const OF_PYTHON = ["hot_code", "input_bound"];
const OF_RANKS = ["late_rank", "imbalance"];
const OF_USUAL_STEPS = [...OF_PYTHON, ...OF_RANKS, "host", "gpu_idle"];

const stepName = ({ step_name: name }: Finding) =>
  seriesOf(name).length || name ? name : seriesOf("train").length ? "train" : view.name;

function seriesFor(finding: Finding) {
  const all = seriesOf(stepName(finding));
  const ofRank = all.filter((each) => finding.ranks.includes(report.processes[each.process].rank));
  const [first] = finding.steps ?? [0];
  // After a restart, a rank has a series for each attempt.
  return (
    ofRank.find(({ numbers }) => numbers[0] <= first && first <= (numbers.at(-1) ?? 0)) ?? ofRank[0] ?? all[0]
  );
}

function showSteps(finding: Finding, id: string): void {
  view.choose(stepName(finding), seriesFor(finding));
  view.marked = finding.steps ? [finding.steps[0], finding.steps[1] + 1] : undefined;
  view.markedIsLasting = ["regression", "drift", "host", "compile", "late_rank"].includes(finding.kind);
  view.site = id === "python" ? (finding.site ?? finding.subject) : "";
  if (view.marked) {
    // The steps around them show what is usual.
    const [first, end] = view.marked;
    const margin = Math.max((end - first) / 2, 15, 4 * (view.series?.steps_a_point ?? 1));
    view.show([first - margin, end + margin]);
  } else view.show(view.whole);
  goTo(id);
}

function inCharts(finding: Finding): Evidence | undefined {
  const { kind, steps: range, site, subject } = finding;
  const series = seriesFor(finding);
  if (!series) return undefined;
  const isSampled = series.places.some(([, phase, own]) => (site ? own === site : phase === subject));
  if (OF_PYTHON.includes(kind) && isSampled)
    return { label: "Show Python's time", show: () => showSteps(finding, "python") };
  if (OF_RANKS.includes(kind) && document.getElementById("ranks"))
    return { label: "Show the ranks", show: () => showSteps(finding, "ranks") };
  if (range || (OF_USUAL_STEPS.includes(kind) && !finding.blamed))
    return {
      label: `Show ${range ? steps(...range) : "the steps"}`,
      show: () => showSteps(finding, "steps"),
    };
  return undefined;
}

// How well a span fits: by its name, and then by its line.
function fit({ blamed, site }: Finding, step: Timeline, span: number, lines: Map<number, string>): number {
  const details = step.details[span];
  if (site && !lines.has(details)) lines.set(details, lineIn(detailsOf(details)));
  const isAtLine = Boolean(site) && `/${lines.get(details)}`.includes(`/${site?.split(" in ")[0]} in `);
  const name = nameOf(step, span);
  const isNamed =
    Boolean(blamed) && (name === blamed || (kindOf(step, span) === "kernel" && name.startsWith(blamed)));
  return 2 * Number(isNamed) + Number(isAtLine);
}

function bestSpan(finding: Finding, among: Timeline[]): [Timeline, number] | undefined {
  const lines = new Map<number, string>();
  let best: [score: number, step: Timeline, span: number] | undefined;
  for (const step of among)
    step.duration.forEach((length, span) => {
      const score = fit(finding, step, span, lines);
      if (score && (!best || (score - best[0] || length - best[1].duration[best[2]]) > 0))
        best = [score, step, span];
    });
  return best && [best[1], best[2]];
}

// Gives the span before it.
function longestGap(among: Timeline[]): [Timeline, number] | undefined {
  let best: [length: number, step: Timeline, span: number] | undefined;
  for (const step of among) {
    let last = -1;
    step.start.forEach((start, span) => {
      if (!isStream(step.tracks[step.track[span]])) return;
      if (last >= 0 && step.track[last] === step.track[span] && start - endOf(step, last) > (best?.[0] ?? 0))
        best = [start - endOf(step, last), step, last];
      if (last < 0 || endOf(step, span) > endOf(step, last)) last = span;
    });
  }
  return best && [best[1], best[2]];
}

function inTimelines(finding: Finding): Evidence | undefined {
  const own = kept.find((each) => finding.trace_id && each.traceId === finding.trace_id);
  if (own) {
    const [, span = 0] = (own.timeline && bestSpan(finding, [own.timeline])) ?? [];
    return { label: own.timeline ? "Open the timeline" : "Show the trace id", show: () => open(own, span) };
  }
  if (!OF_SPANS.includes(finding.kind)) return undefined;
  const all = report.timelines.filter(
    (each) =>
      (!finding.step_name || each.step_name === finding.step_name) &&
      (!finding.ranks.length || finding.ranks.includes(report.processes[each.process].rank)),
  );
  // A live job's first step is start-up.
  const later = all.filter((each) => each.number > 0 || !report.summary.torch_version);
  const named = bestSpan(finding, later) ?? bestSpan(finding, all);
  const [timeline, span] = named ?? (finding.kind === "gpu_idle" ? longestGap(later) : undefined) ?? [];
  const step = kept.find((each) => timeline && each.timeline === timeline);
  if (!(step && timeline) || span === undefined) return undefined;
  return {
    label: named ? "Show it in a timeline" : "Show the longest gap",
    show: () => open(step, span, !named),
  };
}

// Rows name what they are evidence for in `data-for`.
function inTables({ kind, site, subject, ranks, blamed }: Finding): Evidence | undefined {
  const tables: Record<string, [label: string, keys: string[]]> = {
    stalled: ["Show who waits for whom", ranks.map((rank) => `waits ${rank}`)],
    mismatch: ["Show who called what", ranks.map((rank) => `waits ${rank}`)],
    restarts: ["Show the attempts", ["attempt"]],
    slow_network: ["Show the collectives", ["collective"]],
    compile: ["Show the frames", [`compiled ${site?.split(" in ")[0]}`]],
    memory_peak: ["Show the peak", [`holds ${site}`, `peak ${subject}`]],
    failed: ["Show the peak", report.summary.source === "snapshot" ? ["holder"] : []],
    waste: ["Show the line's cost", [`line ${site}`]],
  };
  const [label, keys] = tables[kind] ?? ["Show it in the table", [`op ${blamed}`]];
  const rows = () =>
    [...document.querySelectorAll<HTMLElement>("[data-for]")].filter((row) =>
      row.dataset.for?.split("\n").some((key) => keys.includes(key)),
    );
  return rows().length ? { label, show: () => mark(rows()) } : undefined;
}

// The sections must be in the document.
export function evidenceFor(finding: Finding): Evidence[] {
  const [chart, timeline, table] = [inCharts(finding), inTimelines(finding), inTables(finding)];
  return [
    chart,
    timeline,
    (!timeline || !OF_SPANS.includes(finding.kind) || finding.kind === "waste") && table,
  ].filter((each): each is Evidence => Boolean(each));
}
