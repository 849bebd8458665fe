"""sb3-contrib's RecurrentPPO on CartPole, with its loop over steps replaced by one call."""

import argparse
import math
import sys
from time import perf_counter

import torch
from sb3_contrib import RecurrentPPO
from sb3_contrib.ppo_recurrent import MlpLstmPolicy

from recurra.torch import accelerate

ROLLOUT = 128  # RecurrentPPO's default, which is also its batch size.
TOLERANCE = 1e-4  # Of a gradient's largest value: float32 sums, taken in another order.


class RecurraPolicy(MlpLstmPolicy):
    """Give this to RecurrentPPO in the place of "MlpLstmPolicy"."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        accelerate(self)

    @staticmethod
    def _process_sequence(features, lstm_states, episode_starts, lstm):
        sequences = lstm_states[0].shape[1]
        x = features.reshape(sequences, -1, lstm.input_size).transpose(0, 1)
        resets = episode_starts.reshape(sequences, -1).T.bool()
        outputs, lstm_states = lstm(x, lstm_states, resets=resets)
        return outputs.transpose(0, 1).flatten(0, 1), lstm_states


def new_agent(policy, **options):
    return RecurrentPPO(policy, "CartPole-v1", seed=0, device="cpu", **options)


def gradient_difference(policy):
    """The largest from the stock policy's, on the first training batch, before any clipping."""
    stock, ours = (
        new_agent(each, n_epochs=1, max_grad_norm=math.inf).learn(ROLLOUT).policy.parameters()
        for each in ("MlpLstmPolicy", policy)
    )
    pairs = [(theirs.grad, own.grad) for theirs, own in zip(stock, ours, strict=True)]
    differences = [(theirs - own).abs().max() / theirs.abs().max() for theirs, own in pairs]
    return torch.stack(differences).max().item()


def time_learning(policy, onednn, frames):
    """Seconds, and frames a second, for rollouts and training together."""
    torch.backends.mkldnn.enabled = onednn
    new_agent(policy, n_epochs=1).learn(ROLLOUT)
    agent, start = new_agent(policy), perf_counter()
    agent.learn(frames)
    seconds = perf_counter() - start
    return seconds, agent.num_timesteps / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=4096, help="default: 4096")
    parser.add_argument("--threads", type=int, default=1, help="default: 1")
    options = parser.parse_args()
    if min(options.frames, options.threads) < 1:
        parser.error("--frames and --threads must be at least 1")
    torch.set_num_threads(options.threads)

    difference = gradient_difference(RecurraPolicy)
    print(f"Gradients on one training batch differ by {difference:.1e} of their size.")
    if not difference < TOLERANCE:
        sys.exit(f"That is more than rounding explains: expected under {TOLERANCE:.0e}.")
    print("Each side first runs one untimed rollout, in which Recurra compiles its kernels.\n")
    results = {
        "Stock": time_learning("MlpLstmPolicy", True, options.frames),
        "Stock, oneDNN off": time_learning("MlpLstmPolicy", False, options.frames),
    }
    best = max(rate for _, rate in results.values())
    results["Recurra"] = time_learning(RecurraPolicy, True, options.frames)
    print("Policy                Time  Frames a second  Ratio to the best stock")
    for name, (seconds, rate) in results.items():
        print(f"{name:17}  {seconds:5.1f} s  {rate:15.0f}  {rate / best:22.2f}x")


if __name__ == "__main__":
    main()
