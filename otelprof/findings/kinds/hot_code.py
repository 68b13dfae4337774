"""`input_bound` and `hot_code`: usual steps wait for data, or spend much time outside the model."""

from collections.abc import Iterator

from otelprof.findings import loading, wording
from otelprof.findings.steps import device_idle, functions, usual_of
from otelprof.findings.sums import duration, without_pauses
from otelprof.model.finding import Found
from otelprof.model.rows import PAUSES, Line
from otelprof.model.run import Process
from otelprof.model.site import shown
from otelprof.model.totals import UsualSteps

_LEAST_STEPS = 5
_LEAST_NS_A_STEP = 1_000_000
# Fewer samples than this time stands for could be chance.
_LEAST_SAMPLED_NS = 150_000_000
_LEAST_SHARES = {"data": 0.2, "gc": 0.1, "compile": 0.1}
_LEAST_FUNCTION_SHARE = 0.1
# These have a finding of their own, are the model's work, or wait for others.
_NOT_CODE = {*_LEAST_SHARES, *PAUSES, "forward", "no_grad", "graph", "optimizer", "collective"}


def find(process: Process) -> Iterator[Found]:
    for name, totals in process.steps.items():
        usual = usual_of(totals)
        if name != "window" and usual.steps >= _LEAST_STEPS:
            yield from _in_steps(name, usual, process)


def _in_steps(name: str, usual: UsualSteps, process: Process) -> Iterator[Found]:
    steps = wording.steps_called(name, usual=True)
    work, run = sum(without_pauses(usual.phases_ns).values()), process.time_ns
    own = [line for line in usual.lines if not line.thread]

    idle = device_idle([usual])
    starves = "" if idle is None else f" That starves {usual.timed_device}, which is idle meanwhile."

    def cost(time: float) -> str:
        return f"{duration(time / usual.steps)}, or {min(time / work, 1):.0%} of their time,"

    for phase, least in _LEAST_SHARES.items():
        time = usual.phases_ns.get(phase, 0) if idle is None else idle.get(phase, 0) * usual.steps
        if time < max(least * work, _LEAST_NS_A_STEP * usual.steps):
            continue
        top = next(iter(functions((line for line in own if line.phase == phase), 1)), None)
        site = top.site if top and top.ns_per_step > max(time / 2, _LEAST_SAMPLED_NS) else None
        doing = ("waiting for data" if phase == "data" else wording.in_phase(phase)) + (
            f", mostly at {shown(site)}" if site else ""
        )
        workers, advice = "", wording.ADVICE[phase]
        if phase == "data":
            advice = loading.advice(process, usual, time, work - time)
            workers, worker_site = loading.in_workers(usual)
            site = worker_site or site
        yield Found(
            kind="input_bound" if phase == "data" else "hot_code",
            title=f"{steps} spend {cost(time)} {doing}.{workers}{starves}",
            advice=advice,
            share=time / run,
            subject=phase,
            site=site,
            name=name,
            place=phase,
            outcome="usual",
        )

    outside = [line for line in own if not line.in_model and line.phase not in _NOT_CODE]
    # A thread that is kept waiting is sampled wherever it happened to be.
    waited = process.kept_waiting
    for function in functions(outside, 1):
        time = function.ns_per_step
        if time * (1 - waited) < max(
            _LEAST_FUNCTION_SHARE * work, _LEAST_NS_A_STEP * usual.steps, _LEAST_SAMPLED_NS
        ):
            break
        line = max((line for line in outside if line.site == function.site), key=lambda line: line.time_ns)
        yield Found(
            kind="hot_code",
            title=f"{steps} spend {cost(time)} {_place(line)}.{starves}",
            advice="Make that faster, do it less often, or move it off the step's thread."
            + (" If it loads batches, prefetch them." if usual.phases_ns.get("backward") else ""),
            share=min(time * (1 - waited) / run, 1),
            subject=function.name,
            site=line.site,
            name=name,
            place=line.phase,
            outcome="usual",
        )


def _place(line: Line) -> str:
    where = "in a hook of the backward pass" if line.phase == "backward" else wording.in_phase(line.phase)
    calls = f", which calls {shown(line.inner)}" if line.inner not in ("", line.site) else ""
    return f"{where}, at {shown(line.site)}{calls}"
