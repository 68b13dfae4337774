// Where the page shows what a finding says.
import { type Finding, report, seriesOf, type Timeline } from "./data";
import { goTo, mark } from "./dom";
import { frameFor, showInWholeRun } from "./flame";
import { steps } from "./format";
import { kept, open } from "./kept";
import { isAtLine, siteKey, siteOfSpan } from "./site";
import { detailsOf, endOf, isStream, kindOf, nameOf } from "./spans";
import { view } from "./view";

export interface Evidence {
  label: string;
  show: () => void;
}

const OF_SPANS = ["gpu_idle", "gpu_sync", "exposed_communication", "pageable_copy", "tensor_cores", "waste"];
const OF_WHOLE_RUN = ["start_up", "between_steps"];
const OF_PYTHON = ["hot_code", "input_bound"];
const OF_RANKS = ["late_rank", "imbalance"];
const OF_USUAL_STEPS = [...OF_PYTHON, ...OF_RANKS, "host", "gpu_idle"];

// A step's start is given in whole microseconds.
const SLACK_NS = 1500;

const stepName = (finding: Finding) => finding.step_name || (seriesOf("train").length ? "train" : view.name);

function seriesFor(finding: Finding) {
  const all = seriesOf(stepName(finding));
  const ofRank = all.filter((each) => finding.ranks.includes(report.processes[each.process].rank));
  const [first] = finding.steps ?? [0];
  // After a restart, a rank has a series for each attempt.
  return (
    ofRank.find(({ numbers }) => numbers[0] <= first && first <= (numbers.at(-1) ?? 0)) ?? ofRank[0] ?? all[0]
  );
}

function showSteps(finding: Finding, id: string, frame = ""): void {
  view.choose(stepName(finding), seriesFor(finding));
  view.marked = finding.steps ? [finding.steps[0], finding.steps[1] + 1] : undefined;
  view.markedIsLasting = ["regression", "drift", "host", "compile", "late_rank"].includes(finding.kind);
  view.frame = frame;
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
  if (OF_WHOLE_RUN.includes(kind))
    return { label: "Show the whole run", show: () => showInWholeRun(kind, site) };
  const series = seriesFor(finding);
  if (!series) return undefined;
  const frame = OF_PYTHON.includes(kind) && series.flame && frameFor(series.flame, site, subject);
  if (frame) return { label: "Show Python's time", show: () => showSteps(finding, "python", frame) };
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
function fit({ blamed, site }: Finding, step: Timeline, span: number, atLine: Map<number, boolean>): number {
  const details = step.details[span];
  if (site && !atLine.has(details)) atLine.set(details, isAtLine(siteOfSpan(detailsOf(details)), site));
  const name = nameOf(step, span);
  const isNamed =
    Boolean(blamed) && (name === blamed || (kindOf(step, span) === "kernel" && name.startsWith(blamed)));
  return 2 * Number(isNamed) + Number(atLine.get(details) ?? false);
}

// Whether a part of the step meets the finding's interval. Only the finding's own trace has that.
function meets(
  { trace_id, interval_unix_ns: interval }: Finding,
  step: Timeline,
  start: number,
  end: number,
) {
  if (!interval || step.trace_id !== trace_id) return true;
  const [from, to] = interval.map((each) => each - step.start_unix_us * 1000);
  return start < to + SLACK_NS && end > from - SLACK_NS;
}

function bestSpan(finding: Finding, among: Timeline[]): [Timeline, number] | undefined {
  const atLine = new Map<number, boolean>();
  let best: [score: number, step: Timeline, span: number] | undefined;
  for (const step of among)
    step.duration.forEach((length, span) => {
      const score =
        meets(finding, step, step.start[span], endOf(step, span)) && fit(finding, step, span, atLine);
      if (score && (!best || (score - best[0] || length - best[1].duration[best[2]]) > 0))
        best = [score, step, span];
    });
  return best && [best[1], best[2]];
}

// Gives the span before it.
function longestGap(finding: Finding, among: Timeline[]): [Timeline, number] | undefined {
  let best: [length: number, step: Timeline, span: number] | undefined;
  for (const step of among) {
    let last = -1;
    step.start.forEach((start, span) => {
      if (!isStream(step.tracks[step.track[span]])) return;
      const from = last >= 0 && step.track[last] === step.track[span] ? endOf(step, last) : start;
      if (start - from > (best?.[0] ?? 0) && meets(finding, step, from, start))
        best = [start - from, step, last];
      if (last < 0 || endOf(step, span) > endOf(step, last)) last = span;
    });
  }
  return best && [best[1], best[2]];
}

// The span that the finding names, or else the gap in which the device was idle.
function inSpans(finding: Finding, among: Timeline[]): Evidence | undefined {
  const named = bestSpan(finding, among);
  const gap = !named && finding.kind === "gpu_idle" ? longestGap(finding, among) : undefined;
  const [timeline, span] = named ?? gap ?? [];
  const step = kept.find((each) => timeline && each.timeline === timeline);
  const label = named ? "Show it in a timeline" : "Show the longest gap";
  return step && { label, show: () => open(step, span, !named) };
}

function inTimelines(finding: Finding): Evidence | undefined {
  const own = kept.find((each) => finding.trace_id && each.traceId === finding.trace_id);
  if (!OF_SPANS.includes(finding.kind)) {
    if (!own) return undefined;
    const [, span = 0] = (own.timeline && bestSpan(finding, [own.timeline])) ?? [];
    return { label: own.timeline ? "Open the timeline" : "Show the trace id", show: () => open(own, span) };
  }
  const all = report.timelines.filter(
    (each) =>
      (!finding.step_name || each.step_name === finding.step_name) &&
      (!finding.ranks.length || finding.ranks.includes(report.processes[each.process].rank)),
  );
  // A live job's first step is start-up.
  const later = all.filter((each) => each.number > 0 || !report.summary.torch_version);
  // The span of the interval may have been folded away, and then another like it stands in.
  const anywhere = { ...finding, interval_unix_ns: null };
  return (
    inSpans(
      finding,
      all.filter((each) => each.trace_id === finding.trace_id),
    ) ??
    inSpans(anywhere, later) ??
    inSpans(anywhere, all)
  );
}

// Rows name what they are evidence for in `data-for`.
function inTables(
  { kind, site, subject, ranks, blamed }: Finding,
  isInTimeline: boolean,
): Evidence | undefined {
  const tables: Record<string, [label: string, keys: string[]]> = {
    stalled: ["Show who waits for whom", ranks.map((rank) => `waits ${rank}`)],
    mismatch: ["Show who called what", ranks.map((rank) => `waits ${rank}`)],
    restarts: ["Show the attempts", ["attempt"]],
    slow_network: ["Show the collectives", ["collective"]],
    compile: ["Show the frames", [`compiled ${siteKey(site)}`]],
    memory_peak: ["Show the peak", [`holds ${siteKey(site)}`, `peak ${subject}`]],
    failed: ["Show the peak", report.summary.source === "snapshot" ? ["holder"] : []],
    waste: ["Show the line's cost", [`line ${siteKey(site)}`]],
  };
  const [label, keys] = tables[kind] ?? ["Show it in the table", isInTimeline ? [] : [`op ${blamed}`]];
  const rows = () =>
    [...document.querySelectorAll<HTMLElement>("[data-for]")].filter((row) =>
      row.dataset.for?.split("\n").some((key) => keys.includes(key)),
    );
  return rows().length ? { label, show: () => mark(rows()) } : undefined;
}

// The sections must be in the document.
export function evidenceFor(finding: Finding): Evidence[] {
  const timeline = inTimelines(finding);
  const all = [inCharts(finding), timeline, inTables(finding, Boolean(timeline))];
  return all.filter((each) => each !== undefined);
}
