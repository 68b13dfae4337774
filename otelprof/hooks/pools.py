"""When a worker of `multiprocessing.Pool` is between two tasks. A pool that is done ends it with SIGTERM."""

import sys
from multiprocessing.process import BaseProcess
from typing import Any

from otelprof import _native


def watch_tasks(process: BaseProcess) -> None:
    """In a child, before it runs. It changes only the child's own copies of the queues."""
    worker = getattr(sys.modules.get("multiprocessing.pool"), "worker", None)
    if worker is None or getattr(process, "_target", None) is not worker:
        return
    tasks, results, *_ = process._args  # type: ignore[attr-defined]
    get, put = tasks.get, results.put

    def get_task() -> Any:
        _native.wait_for_task(True)
        task = get()
        # `None` tells it to leave, and the pool does not wait for that.
        _native.wait_for_task(task is None)
        return task

    def put_result(result: object) -> None:
        _native.go_idle()
        _native.wait_for_task(True)
        put(result)

    tasks.get, results.put = get_task, put_result
