"""What `recurra.torch` costs besides arithmetic: the Python around a call, and resets."""

import argparse

import torch
from torch import nn

import recurra.torch
from benchmarks.measure import best_times, confine, keep_freed_memory, worker
from benchmarks.report import duration, machine, markdown
from benchmarks.workloads import CUSTOM, RESET_RATE, make_data

MODES = ("inference", "training")


def call(mode, module, *arguments, **keywords):
    """Training is forward and backward, from the first result to the weights."""
    weights = [*module.parameters()]
    cotangent = torch.randn_like(module(*arguments, **keywords)[0])

    def infer():
        with torch.inference_mode():
            module(*arguments, **keywords)

    def train():
        torch.autograd.grad(module(*arguments, **keywords)[0], weights, cotangent)

    return train if mode == "training" else infer


def comparison(pairs, titles, relate, rounds):
    """A table of each pair's two times, and of what `relate` makes of them."""
    runs = {(name, side): pair[side] for name, pair in pairs.items() for side in (0, 1)}
    times = best_times(runs, rounds)
    columns = {"Call": [*pairs]}
    columns |= {titles[side]: [duration(times[name, side]) for name in pairs] for side in (0, 1)}
    columns[titles[2]] = [relate(times[name, 0], times[name, 1]) for name in pairs]
    return markdown(columns, left={"Call"})


def fixed_costs(rounds):
    """On one step of a layer so small that its arithmetic hardly counts."""
    x, frame, cell, pairs = torch.ones(1, 1, 4), torch.ones(1, 4), nn.LSTMCell(4, 4), {}
    for mode in MODES:
        for name, state in {"GRU": x, "LSTM": (x, x)}.items():
            layers = [getattr(library, name)(4, 4) for library in (recurra.torch, nn)]
            pairs[f"`{name}`, {mode}"] = [call(mode, layer, x, state) for layer in layers]
        pairs[f"`Recurrent(nn.LSTMCell)`, {mode}"] = [
            call(mode, recurra.torch.Recurrent(cell), x, (frame, frame)),
            call(mode, cell, frame, (frame, frame)),
        ]
    titles = ("Recurra", "torch.nn", "Ratio")
    return comparison(pairs, titles, lambda ours, theirs: f"{theirs / ours:.2f}x", rounds)


def cost_of_resets(rounds):
    row = next(row for row in CUSTOM if row.name == "ppo")
    data = make_data(row)
    x, resets, h, c = map(torch.tensor, (data.x, data.resets, *data.state))
    cell = nn.LSTMCell(row.input, row.hidden)
    layers = {
        "`LSTM`": (recurra.torch.LSTM(row.input, row.hidden), (h, c)),
        "`Recurrent(nn.LSTMCell)`": (recurra.torch.Recurrent(cell), (h[0], c[0])),
    }
    pairs = {
        f"{name}, {mode}": [call(mode, layer, x, state, resets=each) for each in (None, resets)]
        for mode in MODES
        for name, (layer, state) in layers.items()
    }
    titles = ("Without", "With resets", "Added")
    return comparison(pairs, titles, lambda plain, reset: f"{reset / plain - 1:+.1%}", rounds)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.torch_overheads", description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="default: 20")
    parser.add_argument("--threads", type=int, default=1, help="default: 1")
    options = parser.parse_args()
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    confine(options.threads)
    keep_freed_memory()
    with worker() as run:  # The allocator's settings only reach a new process.
        run(torch.set_num_threads, options.threads)
        print(f"## Fixed cost of a call\n\n{run(fixed_costs, options.rounds)}\n")
        print(f"## Resets at {RESET_RATE:.0%} of steps\n\n{run(cost_of_resets, options.rounds)}\n")
    print(f"{machine(options.threads)}. Best of {options.rounds} alternating rounds.")


if __name__ == "__main__":
    main()
