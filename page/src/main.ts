import { navigate, onRestore, restore } from "./address";
import { betweenSection, restartsSection } from "./between";
import { chartsSection } from "./charts";
import { comparisonSection } from "./comparison";
import { costsSection } from "./costs";
import { report } from "./data";
import { button, goTo, h, note, section } from "./dom";
import { addFindings, findingsSection } from "./findings";
import { flameSection, wholeRunSection } from "./flame";
import { count, percent } from "./format";
import { heatmapSection } from "./heatmap";
import { keptSection } from "./kept";
import { memorySection } from "./memory";
import { toggleTheme } from "./theme";
import { totalsSection } from "./totals";

const { summary, processes, comparison, left_out: leftOut } = report;
const facts = [
  `Run ${summary.run_id}`,
  report.start_unix_ms &&
    `${new Date(report.start_unix_ms).toISOString().slice(0, 16).replace("T", " ")} UTC`,
  summary.world_size > 1
    ? `${count(summary.world_size)} ranks`
    : processes.length > 1 && `${count(processes.length)} processes`,
  summary.torch_version && `torch ${summary.torch_version}`,
  report.device_name,
  summary.training_share && `${percent(summary.training_share)} of its time is training`,
  ...Object.entries(summary.work_per_second).map(
    ([unit, rate]) => `${count(rate, rate < 100 ? 2 : 0)} ${unit} a second`,
  ),
  !summary.finished && "not finished",
];
const hasSeries = Object.keys(report.series).length > 0;
const hasFlame = Object.values(report.series).some((all) => all.some((each) => each.flame));
const sections = Object.entries({
  Findings: findingsSection(),
  Comparison: comparison && comparisonSection(comparison),
  Steps: hasSeries && chartsSection(),
  Ranks: hasSeries && processes.length > 1 && heatmapSection(),
  Collectives: betweenSection(),
  Restarts: restartsSection(),
  Python: hasFlame && flameSection(),
  Run: wholeRunSection(),
  Costs: costsSection(),
  Memory: memorySection(),
  Timelines: keptSection(),
  Ops: totalsSection(),
  "Left out":
    leftOut.length > 0 &&
    section("left-out", "Left out", h("ul", {}, ...leftOut.map((each) => h("li", {}, each)))),
}).filter((entry): entry is [string, HTMLElement] => Boolean(entry[1]));

function linkTo(label: string, id: string): HTMLElement {
  const link = h("a", { href: `#at=${id}` }, label);
  link.addEventListener("click", (event) => {
    event.preventDefault();
    navigate(() => goTo(id));
  });
  return link;
}

document.body.append(
  h(
    "nav",
    { "aria-label": "Sections" },
    h("strong", {}, "otelprof"),
    ...sections.map(([label, { id }]) => linkTo(label, id)),
    h("span", { class: "grow" }),
    button("Light or dark", toggleTheme),
  ),
  h(
    "main",
    {},
    h("header", {}, h("h1", {}, summary.service), note(facts.filter(Boolean).join(" · "))),
    ...sections.map(([, each]) => each),
    note(`Written by otelprof ${report.version}.`),
  ),
);
addFindings();
history.scrollRestoration = "manual";
onRestore((state) => {
  // The charts have their height only after the first frame.
  const id = state.get("at");
  if (id) requestAnimationFrame(() => requestAnimationFrame(() => goTo(id)));
  else if (!state.has("evidence")) scrollTo(0, 0);
});
restore();
