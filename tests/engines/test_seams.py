"""What the hooks use of vLLM, SGLang and torchtitan, read from their latest releases.

`make test-engines` runs this. They need an accelerator's libraries or another torch, so their source is
parsed.
"""

import ast
import os
import zipfile
from pathlib import Path

import pytest

SEAMS = {
    "vllm/v1/worker/gpu_worker.py": {"Worker": "__init__ execute_model(self,scheduler_output sample_tokens"},
    "vllm/v1/core/sched/output.py": {
        "SchedulerOutput": "scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens "
        "total_num_scheduled_tokens",
        "NewRequestData": "req_id",
        "CachedRequestData": "req_ids num_output_tokens",
    },
    "sglang/srt/managers/scheduler.py": {
        "Scheduler": "__init__ run_batch(self,batch process_batch_result(self,batch,result on_idle"
    },
    "sglang/srt/managers/schedule_batch.py": {
        "ScheduleBatch": "reqs forward_mode decoding_reqs extend_num_tokens"
    },
    "torchtitan/components/data/loader.py": {"GrainDataLoader": "__iter__"},
    "sglang/srt/model_executor/forward_mode.py": {"ForwardMode": "EXTEND MIXED DECODE TARGET_VERIFY"},
}


def members(node):
    for each in node.body:
        if isinstance(each, ast.FunctionDef):
            names = [argument.arg for argument in each.args.args]
            yield from (
                each.name,
                *(f"{each.name}({','.join(names[:count])}" for count in range(len(names) + 1)),
            )
        elif isinstance(each, ast.AnnAssign | ast.Assign):
            yield ast.unparse(each.target if isinstance(each, ast.AnnAssign) else each.targets[0])


@pytest.mark.parametrize("file", SEAMS)
def test_the_release_has_what_the_hook_uses(file):
    (wheel,) = Path(os.environ["WHEELS"]).glob(f"{file.partition('/')[0]}-*.whl")
    with zipfile.ZipFile(wheel) as files:
        classes = {
            each.name: each for each in ast.parse(files.read(file)).body if isinstance(each, ast.ClassDef)
        }
    for name, used in SEAMS[file].items():
        assert set(used.split()) <= set(members(classes[name]))
