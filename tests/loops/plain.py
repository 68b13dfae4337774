import io

import torch
from IPython import InteractiveShell
from torch import nn

import otelprof
from loops.clock import STEPS, Descent, Layer, loader, run

BATCH = torch.ones(1, 8)


def by_hand(clock):
    model = Layer(clock)
    for batch in loader(clock):
        model(batch).sum().backward()
        clock.end_step()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 1e-3 * parameter.grad
                parameter.grad = None


def by_hand_with_autograd_grad(clock):
    model = Layer(clock)
    for batch in loader(clock):
        (gradient,) = torch.autograd.grad(model(batch).sum(), model.weight)
        clock.end_step()
        model.weight.data -= 1e-3 * gradient


def train(clock, model, batches, before=lambda: None, after=lambda number: None):
    optimizer = Descent(model.parameters(), clock)
    for number, batch in enumerate(batches):
        before()
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        after(number)


def plain(clock):
    train(clock, Layer(clock), loader(clock))


def accumulation(clock):
    model = Layer(clock, 15, 20)
    optimizer = Descent(model.parameters(), clock)
    for number, batch in enumerate(loader(clock, 3 * STEPS)):
        model(batch).sum().backward()
        if number % 3 == 2:
            optimizer.step()


def unmarked_fetch(clock):
    train(clock, Layer(clock), [BATCH] * STEPS, lambda: clock.spend("other", 30))


def fetch_in_a_range(clock):
    fetch = torch.profiler.record_function("data")(lambda: clock.spend("data", 30))
    train(clock, Layer(clock), [BATCH] * STEPS, fetch)


def own_phases(clock):
    @otelprof.phase("data")
    def batches():
        for _ in range(STEPS):
            clock.spend("data", 20)
            yield BATCH

    train(clock, Layer(clock), batches(), otelprof.phase("augment")(lambda: clock.spend("augment", 30)))


def frozen_backbone(clock):
    model = nn.Sequential(Layer(clock).requires_grad_(False), Layer(clock))
    train(clock, model, loader(clock), lambda: model.train()[0].eval())


def teacher(clock):
    teacher = Layer(clock)
    train(clock, Layer(clock), loader(clock), torch.no_grad()(lambda: teacher.eval()(BATCH)))


def in_eval_mode(clock):
    train(clock, Layer(clock).eval(), loader(clock))


def evaluation(clock):
    model = Layer(clock)

    def evaluate(number):
        if number % 3 == 2:
            model.eval()
            model.spend = lambda phase, time: clock.spend("eval", time)
            with torch.no_grad():
                for batch in loader(clock, 3, "eval"):
                    model(batch)
            model.train().spend = clock.spend

    train(clock, model, loader(clock), after=evaluate)


def checkpoints(clock):
    class SlowToSave:
        def __reduce__(self):
            clock.spend("checkpoint", 100)
            return int, ()

    train(
        clock,
        Layer(clock),
        loader(clock),
        after=lambda number: number % 3 or torch.save(SlowToSave(), io.BytesIO()),
    )


def gan(clock, critic_steps=1):
    generator, critic = Layer(clock, 20, 20), Layer(clock, 30, 40)
    optimizers = [Descent(each.parameters(), clock, ends_step=False) for each in (generator, critic)]
    for number in range(STEPS):
        with torch.no_grad():
            fake = generator(BATCH)
        critic(fake).sum().backward()
        optimizers[1].step()
        if number % critic_steps == critic_steps - 1:
            critic(generator(BATCH)).sum().backward()
            optimizers[0].step()
        clock.end_step()


def gan_with_several_critic_steps(clock):
    gan(clock, 3)


def rollouts(clock):
    model = Layer(clock)

    @torch.no_grad()
    def roll_out(number):
        for _ in range(5 * (number % 3 == 2)):
            model(BATCH)

    train(clock, model, [BATCH] * STEPS, after=roll_out)


def closure(clock):
    model = Layer(clock)
    optimizer = Descent(model.parameters(), clock)
    for batch in loader(clock):
        optimizer.step(lambda batch=batch: model(batch).sum().backward())


def gradient_scaler(clock):
    model, scaler = Layer(clock), torch.amp.GradScaler("cpu")
    optimizer = Descent(model.parameters(), clock)
    for batch in loader(clock):
        scaler.scale(model(batch).sum()).backward()
        scaler.step(optimizer)
        scaler.update()


def notebook(clock):
    model, shell = Layer(clock), InteractiveShell.instance()
    shell.user_ns.update(model=model, optimizer=Descent(model.parameters(), clock), batch=BATCH)
    for _ in range(2):
        shell.run_cell("for _ in range(4):\n model(batch).sum().backward()\n optimizer.step()").raise_error()
        clock.spend("idle", 500)


if __name__ == "__main__":
    InteractiveShell.instance()
    # The first two need a process in which no optimizer has been built.
    run(
        [
            by_hand,
            by_hand_with_autograd_grad,
            plain,
            accumulation,
            unmarked_fetch,
            fetch_in_a_range,
            own_phases,
            frozen_backbone,
            teacher,
            in_eval_mode,
            evaluation,
            checkpoints,
            gan,
            gan_with_several_critic_steps,
            rollouts,
            closure,
            gradient_scaler,
            notebook,
        ]
    )
