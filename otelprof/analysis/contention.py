"""Who has taken the cores for which a job's steps wait, and what can be done about that."""

from typing import NamedTuple

from otelprof.tables.process import Process
from otelprof.tables.rows import total


class Contention(NamedTuple):
    # A clause for a title. It is empty if the taker is not known.
    taker: str
    advice: str


def of(process: Process, reason: str) -> Contention:
    """`reason` is `core` or `quota`."""
    more = "raise the container's CPU limit" if reason == "quota" else "give the job more cores"
    # Processes outside the container use none of its quota.
    taken = {
        who: time for who, time in process.cores_taken_ns.items() if (reason, who) != ("quota", "others")
    }
    who = next(iter(total([taken])), "")
    cores = "1 core" if process.cores == 1 else f"{process.cores:g} cores"
    threads = process.threads_a_rank or process.threads // process.ranks_on_host
    # Ranks may be bound to cores of their own, and torch's threads may have nothing to do.
    if who:
        ranks = process.ranks_on_host if taken.get("ranks") else 1
        threads_compete = 10 * (taken.get("threads", 0) + taken.get("ranks", 0)) > sum(taken.values())
    else:
        ranks, threads_compete = process.threads // max(threads, 1), True
    if threads_compete and threads > 1 and threads * ranks > process.cores > 0:
        return Contention(
            f"torch runs {threads * ranks} threads on {cores}",
            f"Set OMP_NUM_THREADS or torch.set_num_threads to {max(int(process.cores // ranks), 1)}, "
            f"from {threads}.",
        )
    if who == "ranks" or (not who and ranks > 1 and ranks > process.cores > 0):
        return Contention(
            f"the job's {ranks} ranks on this host share {cores}",
            f"Run fewer ranks on each host, or {more}.",
        )
    if who == "children" and process.loader_workers:
        return Contention(
            f"the job's own DataLoader workers compete for its {cores}",
            f"Make samples cheaper to load, or {more}. More workers would not help.",
        )
    if who == "children":
        return Contention(
            f"processes that the job has started compete for its {cores}",
            f"Start fewer of them, or {more}.",
        )
    if who == "threads":
        return Contention(
            f"the process's other threads compete for its {cores}",
            f"Run fewer threads, in its own pools and those of its libraries, or {more}.",
        )
    if who == "others":
        return Contention(
            "processes outside the job take its cores",
            "Give the job cores of its own, or move the other work off this host.",
        )
    if reason == "quota":
        return Contention("", "Raise the container's CPU limit.")
    return Contention("", "See what else runs on the job's cores, and give the job cores of its own.")
