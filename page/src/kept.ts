// The steps that have a trace or an incident. A trace may be in the page, in the run's folder or in a collector.
import { navigate, numberIn, onRestore, remember } from "./address";
import { type Incident, processLabel, report, type Timeline } from "./data";
import { button, empty, fill, goTo, h, note, onKeys, section } from "./dom";
import { count, duration } from "./format";
import { search, sideBySide } from "./spans";
import { numeric, table } from "./table";
import { highlight, reveal, shownTimeline, timelineOf } from "./timeline";

export interface Kept {
  name: string;
  number: number;
  rank: number;
  process?: number;
  duration: number;
  traceId: string;
  incident?: Incident;
  timeline?: Timeline;
}

function gather(): Kept[] {
  const shown = report.timelines.map(
    (timeline): Kept => ({
      name: timeline.step_name,
      number: timeline.number,
      rank: report.processes[timeline.process].rank,
      process: timeline.process,
      duration: timeline.duration[0],
      traceId: timeline.trace_id,
      timeline,
    }),
  );
  const incidents = report.summary.incidents.map((incident): Kept => {
    const { step_name: name, number, rank, trace_id: traceId } = incident;
    const at = shown.findIndex(
      (each) => each.traceId === traceId && each.number === number && each.name === name,
    );
    return {
      name,
      number,
      rank,
      traceId,
      duration: incident.duration_ns,
      ...(at >= 0 && shown.splice(at, 1)[0]),
      incident,
    };
  });
  const isWindow = (each: Kept) => Number(each.name === "window");
  return [
    ...incidents,
    ...shown.sort((a, b) => isWindow(a) - isWindow(b) || a.number - b.number || a.rank - b.rank),
  ];
}

export const kept = gather();
const panel = h("div", { id: "timeline", tabindex: "-1" });
const whose = (step: Kept) => (step.process === undefined ? `rank ${step.rank}` : processLabel(step.process));

const MAX_RANKS = 16;
let current: Kept | undefined;

const onAllRanks = ({ name, number }: Kept) =>
  report.timelines
    .filter((each) => each.step_name === name && each.number === number)
    .slice(0, MAX_RANKS)
    .sort((a, b) => a.process - b.process);

function draw(step: Kept, withOthers = false): void {
  current = step;
  const ranks = onAllRanks(step);
  const toggle = () =>
    navigate(() => {
      draw(step, !withOthers);
      remember({
        kept: kept.indexOf(step),
        ranks: withOthers ? undefined : 1,
        span: undefined,
        gap: undefined,
      });
      goTo("timeline");
    });
  const where = report.has_local_traces
    ? "This page had no room for its trace. “otelprof export --format perfetto” writes those that the run's folder still has."
    : "Its trace went to a collector. Search for the trace id above in Grafana or Jaeger.";
  fill(
    panel,
    h(
      "h3",
      {},
      `${step.name} step ${count(step.number)}${report.processes.length > 1 ? ` on ${whose(step)}` : ""}, ${duration(step.duration)}`,
    ),
    step.incident && h("p", {}, step.incident.explanation),
    h(
      "div",
      { class: "controls" },
      step.traceId && h("p", { class: "quiet grow" }, "Trace id ", h("code", {}, step.traceId)),
      ranks.length > 1 &&
        button(withOthers ? `Show only ${whose(step)}` : `Show ${ranks.length} ranks side by side`, toggle),
    ),
    step.timeline
      ? timelineOf(withOthers ? sideBySide(ranks) : step.timeline)
      : empty(step.traceId ? where : "No trace was kept of this step."),
  );
}

export function open(step: Kept, span = 0, isGap = false): void {
  draw(step);
  remember({ kept: kept.indexOf(step), ranks: undefined, span: undefined, gap: undefined });
  goTo("timeline");
  if (step.timeline && span) reveal(span, isGap);
}

// It covers all kept steps, from the one that is shown on.
function searchBox(): HTMLElement {
  const input = h("input", {
    type: "search",
    placeholder: "Search names, shapes, modules, lines",
    "aria-label": "Search the spans",
  });
  const status = h("span", { class: "quiet", role: "status" });
  let [found, next]: [[Timeline, number][], number] = [[], 0];
  const highlightOwn = () =>
    highlight(
      input.value.trim()
        ? found.filter(([step]) => step === current?.timeline).map(([, span]) => span)
        : null,
    );
  input.addEventListener("input", () => {
    const own = current?.timeline;
    const inOrder = report.timelines.toSorted((a, b) => Number(b === own) - Number(a === own));
    [found, next] = [search(inOrder, input.value), 0];
    const within = new Set(found.map(([step]) => step)).size;
    status.textContent =
      input.value.trim() &&
      `${count(found.length)} found in ${count(within)} of ${count(inOrder.length)} kept steps. Enter goes to the next`;
    highlightOwn();
  });
  onKeys(input, {
    Enter: () => {
      if (!found.length) return;
      const [timeline, span] = found[next % found.length];
      const step = kept.find((each) => each.timeline === timeline) as Kept;
      if (step !== current || isSideBySide()) draw(step);
      remember({ kept: kept.indexOf(step), ranks: undefined });
      highlightOwn();
      reveal(span, false);
      status.textContent = `${count((next++ % found.length) + 1)} of ${count(found.length)} found`;
    },
  });
  return h("div", { class: "controls" }, input, status);
}

export function keptSection(): HTMLElement | undefined {
  if (!kept.length) return undefined;
  onRestore((state) => {
    const [step, span] = [kept[numberIn(state, "kept") ?? -1], numberIn(state, "span")];
    if (!step) return;
    draw(step, state.has("ranks"));
    if (step.timeline && span) reveal(span, state.has("gap"));
  });
  // The first step is start-up, which says least about the job.
  draw(kept.find((each) => each.incident || each.number > 0) ?? kept[0]);
  return section(
    "traces",
    "Kept steps",
    note("Slow and failed steps come first. Choose one to open its timeline."),
    h(
      "div",
      { class: "short" },
      table("Kept steps", kept, [
        {
          title: "Step",
          value: (row) => row.number,
          show: (row) =>
            button(`${row.name} ${count(row.number)}`, () => navigate(() => open(row)), { class: "link" }),
        },
        { title: "Process", value: (row) => (report.processes.length > 1 ? whose(row) : "") },
        numeric("Time", (row) => row.duration, duration),
        {
          title: "Cause",
          value: ({ incident }) => (incident?.kind === "slow" ? incident.cause : (incident?.kind ?? "")),
        },
        numeric("Spans", (row) => row.timeline?.start.length ?? 0, count),
        { title: "Explanation", value: (row) => row.incident?.explanation ?? "" },
      ]),
    ),
    report.timelines.length > 0 && searchBox(),
    panel,
  );
}

const isSideBySide = () => !report.timelines.includes(shownTimeline() as Timeline);
