import { navigate, numberIn, onRestore, remember } from "./address";
import { type Finding, report } from "./data";
import { button, fill, h, note, section } from "./dom";
import { type Evidence, evidenceFor } from "./evidence";
import { percent } from "./format";

const BEST = 3;
const FATAL = ["failed", "died", "stalled", "mismatch"];
const cards = h("div");

function card(finding: Finding, evidence: Evidence[], first: number, place: number): HTMLElement {
  const follow = (at: number) =>
    navigate(() => {
      remember({ evidence: first + at });
      evidence[at].show();
    });
  return h(
    "article",
    { class: `card ${FATAL.includes(finding.kind) ? "bad" : "warn"}` },
    h("span", { class: "tag" }, finding.kind.replaceAll("_", " ")),
    finding.share !== null &&
      h(
        "span",
        { class: "quiet" },
        ` ${finding.share_is_bound ? "up to " : ""}${percent(finding.share)} of the run`,
      ),
    place >= 0 && h("strong", {}, ` · ${["The best", "The second best", "The third best"][place]} change`),
    h("p", { class: "title" }, finding.title),
    h(
      "div",
      { class: "controls" },
      h("p", { class: "grow" }, finding.advice && `Try: ${finding.advice}`),
      ...evidence.map(({ label }, at) => button(label, () => follow(at))),
    ),
  );
}

// The other sections must be in the document, because a button is made only for evidence that they show.
export function addFindings(): void {
  const { findings } = report.summary;
  const gains = findings.filter((each) => each.share && !["host", "stalled"].includes(each.kind));
  const best =
    gains.length > 1 ? gains.toSorted((a, b) => (b.share ?? 0) - (a.share ?? 0)).slice(0, BEST) : [];
  const all: Evidence[] = [];
  fill(
    cards,
    ...findings.map((finding) => {
      const own = evidenceFor(finding);
      return card(finding, own, all.push(...own) - own.length, best.indexOf(finding));
    }),
  );
  // This comes first, because the address also holds what the reader has changed since.
  onRestore((state) => all[numberIn(state, "evidence") ?? -1]?.show(), true);
}

export function findingsSection(): HTMLElement {
  const { findings, verdict, advice } = report.summary;
  // The verdict also says if recording ended early, or if ranks are missing.
  const given = findings.find((finding) => verdict.includes(finding.title));
  const rest = given && verdict.replace(given.title, "").trim();
  const plain = given
    ? rest && note(rest)
    : h(
        "article",
        { class: `card ${verdict.startsWith("No slow steps") ? "good" : ""}` },
        h("p", { class: "title" }, verdict),
        advice && h("p", {}, `Try: ${advice}`),
      );
  return section("findings", "Findings", plain, cards);
}
