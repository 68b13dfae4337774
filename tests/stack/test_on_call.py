"""What someone on call gets from the shipped stack, with nothing but its backends."""

import json
import shutil
import time

from support.jobs import eventually, fetch, free_port
from support.stack import Stack

JOB = """
import signal, torch.distributed as dist

dist.init_process_group("gloo")
is_bad, kept = dist.get_rank() == 1, []

def remember():
    kept.append(torch.ones(2**16))

def upload_metrics():
    time.sleep(0.03 if is_bad and os.path.exists("slow") else 0)

def read_shard():
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)

class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.04)
            if is_bad and os.path.exists("kill"):
                read_shard()
            yield torch.ones(4)

def batches():
    for batch in torch.utils.data.DataLoader(Samples()):
        yield batch
        upload_metrics()
        if is_bad:
            remember()

train(batches(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)))
"""


def test_a_slowdown_a_leak_and_a_kill_are_named_and_lead_to_their_traces(job):
    with Stack(job.folder, speed_up=30) as stack:
        stack.start_prometheus()
        stack.start_jaeger_2()
        stack.start_collector()
        started, script = time.time(), job.script(JOB)
        ranks = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        for rank in (0, 1):
            job.start(
                "python", script, RANK=rank, OTELPROF_DIR=job.out / str(rank), **ranks, **stack.variables
            )

        def delivered(name):
            shutil.rmtree(job.out, ignore_errors=True)
            alerts = [each for each in stack.alerts if each["labels"]["alertname"] == f"Otelprof{name}"]
            return [each["labels"] | each["annotations"] for each in alerts]

        history = "count_over_time(otelprof:run:step_seconds:mean5m[5m]) > 45"
        eventually(lambda: stack.ask("query", query=history)["result"], 120)
        job.touch("slow")
        slow, *_ = eventually(lambda: delivered("StepTimeRegressed"), 90)
        assert slow["description"].startswith("Rank 1 on ")
        assert " in upload_metrics." in slow["description"]
        assert slow["dashboard_url"].endswith(f"/d/otelprof-overview?var-job=train&var-run={slow['run_id']}")

        leak, *others = eventually(lambda: delivered("MemoryGrowing"), 90)
        assert {each["rank"] for each in (leak, *others)} == {"1"}
        assert leak["host"] in leak["summary"]
        assert " in remember." in leak["description"]

        job.touch("kill")
        gone, *others = eventually(lambda: delivered("RankGone"))
        assert ({each["rank"] for each in (gone, *others)}, gone["how"]) == ({"1"}, "died")
        assert "died in the data phase, at train.py:" in gone["summary"]
        assert gone["site"].endswith(" in read_shard")
        assert gone["description"] == "Ranks that only lost a peer or were told to stop: 1."
        for each in (slow, leak, gone):
            print(each["summary"], each["description"], each["runbook_url"])

        buckets = "otelprof_step_duration_seconds_bucket"
        series = stack.ask("query_exemplars", query=buckets, start=started, end=time.time())
        dots = [dot["labels"]["trace_id"] for each in series for dot in each["exemplars"]]
        assert dots
        assert all("train" in {span["operationName"] for span in stack.trace(dot)} for dot in dots)

        def evidence_of(kind, function):
            """The step to which the finding's span links."""
            for span in stack.search("train", {"otelprof.finding.kind": kind}):
                tags = {tag["key"]: tag["value"] for tag in span["tags"]}
                if tags.get("code.function.name") == function and span["references"]:
                    assert tags["otelprof.finding.advice"]
                    return stack.trace(span["references"][0]["traceID"])
            return None

        assert eventually(lambda: evidence_of("memory_growth", "remember"))
        assert eventually(lambda: evidence_of("regression", "upload_metrics"))
        (last_step,) = eventually(lambda: evidence_of("died", "read_shard"))
        assert {"key": "error", "type": "bool", "value": True} in last_step["tags"]
        assert "Steps slowed from" in (job.folder / "servers.log").read_text()
        rules = json.loads(fetch(f"{stack.prometheus}/api/v1/rules"))["data"]["groups"]
        assert {rule["health"] for group in rules for rule in group["rules"]} == {"ok"}
