"""A job whose threads train and serve, and are sent exceptions, signals and time-outs at random moments.

It takes a seed, how many to send, and what the main thread does. It prints those that went astray.
"""

import contextlib
import contextvars
import ctypes
import json
import queue
import random
import signal
import sys
import threading
import time

import torch
from opentelemetry import context, trace
from opentelemetry.sdk.trace import TracerProvider

import otelprof


class TimedOut(Exception):
    pass


class Cancelled(BaseException):
    pass


class WithOwnMessage(RuntimeError):
    def __init__(self):
        super().__init__("took too long")


class Refused(Exception):
    """The job's own failure, which it catches."""


# Among them are those that a bug of otelprof's would raise, and those that it would catch.
KINDS = [TimedOut, Cancelled, WithOwnMessage, TimeoutError, RuntimeError, TypeError, KeyboardInterrupt]
seed, count, main_work = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
chance = random.Random(seed)
# OpenTelemetry's own `detach` swallows exceptions, so the span stays current in a context of its own.
in_request = contextvars.Context()
in_request.run(
    context.attach, trace.set_span_in_context(TracerProvider().get_tracer("job").start_span("request"))
)
batch = torch.ones(2, 4)


class Picky(torch.nn.Linear):
    def forward(self, x):
        if len(x) == 1:
            raise Refused
        return super().forward(x)


trained = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
served = torch.nn.Sequential(Picky(4, 4), torch.nn.ReLU())
optimizer = None
loader = torch.utils.data.DataLoader(torch.ones(4, 4), batch_size=2)


def train():
    global optimizer
    if optimizer is None and main_work != "update_by_hand":
        optimizer = torch.optim.SGD(trained.parameters(), lr=0)
    torch.set_grad_enabled(True)
    trained.train()
    for each in loader:
        trained.zero_grad()
        with otelprof.phase("own"):
            otelprof.count("samples", 2)
        trained(each).sum().backward()
        if optimizer:
            optimizer.step()


def serve():
    torch.set_grad_enabled(False)
    served(batch)
    in_request.run(served, batch)
    with contextlib.suppress(Refused):
        served(batch[:1])


def serve_in_marked_steps():
    torch.set_grad_enabled(False)
    with contextlib.suppress(Refused), otelprof.step("request", {"size": 2}):
        served(batch)
        served(batch[:1])


class Worker:
    def __init__(self, work):
        self.work, self.ident, self.is_ready = work, None, False

    def run(self):
        self.ident = threading.get_ident()
        # An exception in the middle of an import would spoil it.
        self.work()
        while not is_done:
            try:
                self.is_ready = True
                while not is_done:
                    self.work()
            except BaseException as error:
                self.is_ready = False
                arrivals.put((self, error))


def on_signal(number, frame):
    raise in_flight("from a handler") if in_flight is not WithOwnMessage else in_flight


def send(worker, how):
    delay = chance.random() * 5e-4
    if how == "timer":
        signal.setitimer(signal.ITIMER_REAL, delay + 1e-6)
        return
    time.sleep(delay)
    if how == "signal":
        signal.pthread_kill(worker.ident, signal.SIGALRM)
    else:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(worker.ident), ctypes.py_object(in_flight))


def send_all():
    global in_flight, is_done
    for _ in range(count):
        worker, in_flight = chance.choice([workers[0], *workers]), chance.choice(KINDS)
        # A training loop swallows one TypeError in a few thousand by itself, with otelprof off too.
        in_flight = ValueError if in_flight is TypeError and worker.work is train else in_flight
        how = chance.choice(["timer", "signal", "thread"]) if worker is workers[0] else "thread"
        while not worker.is_ready:
            time.sleep(1e-4)
        send(worker, how)
        try:
            receiver, error = arrivals.get(timeout=20)
        except queue.Empty:
            receiver, error = None, None
        if receiver is not worker or type(error) is not in_flight:
            astray.append(f"{in_flight.__name__} by {how} for {worker.work.__name__} gave {error!r}")
            break
    is_done = True


workers = [Worker(each) for each in ((serve, train) if main_work == "serve" else (train, serve))]
workers.append(Worker(serve_in_marked_steps))
arrivals, astray, in_flight, is_done = queue.SimpleQueue(), [], None, False
signal.signal(signal.SIGALRM, on_signal)
sys.unraisablehook = lambda lost: arrivals.put((None, f"ignored in {lost.object}: {lost.exc_value!r}"))
# The sender then gets the GIL between any two instructions, and not only during ops.
sys.setswitchinterval(1e-5)
threads = [threading.Thread(target=each) for each in (*(worker.run for worker in workers[1:]), send_all)]
for _ in range(3):
    workers[0].work()
for thread in threads:
    thread.start()
workers[0].run()
for thread in threads:
    thread.join()
print(json.dumps(astray))
