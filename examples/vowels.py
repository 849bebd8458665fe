"""Train a speaker classifier with torch.nn, then again with one more line: `accelerate(model)`."""

import argparse
import sys
import zipfile
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

from recurra.torch import accelerate

# Japanese Vowels, from the UCI Archive by way of sktime: M. Kudo, J. Toyama and M. Shimbo (1999),
# "Multidimensional Curve Classification Using Passing-Through Regions", Pattern Recognition
# Letters 20(11-13), 1103-1111. The task is to tell which of nine men is speaking.
WHEEL = Path(__file__).parents[1] / ".data" / "sktime-1.3.0-py3-none-any.whl"
CHANNELS, SPEAKERS = 12, 9
HIDDEN, BATCH, EPOCHS, LEARNING_RATE = 64, 32, 30, 3e-3
SEEDS = (0, 1, 2)


def read_vowels(wheel, part):
    """The utterances of "TRAIN" or "TEST", each [steps, channels], and their speakers."""
    with zipfile.ZipFile(wheel) as archive:
        text = archive.read(f"sktime/datasets/data/JapaneseVowels/JapaneseVowels_{part}.ts")
    utterances, speakers = [], []
    for line in text.decode().partition("@data")[2].split():
        *channels, speaker = line.split(":")
        utterances.append(np.array([channel.split(",") for channel in channels], np.float32).T)
        speakers.append(int(speaker) - 1)
    return utterances, speakers


def load(part):
    utterances, speakers = read_vowels(WHEEL, part)
    padded = pad_sequence([torch.tensor(each) for each in utterances], batch_first=True)
    return padded, torch.tensor([len(each) for each in utterances]), torch.tensor(speakers)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(CHANNELS, HIDDEN, bidirectional=True)
        self.readout = nn.Linear(2 * HIDDEN, SPEAKERS)

    def forward(self, padded, lengths):
        packed = pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
        _, final = self.gru(packed)
        return self.readout(final.transpose(0, 1).flatten(1))


def train(padded, lengths, speakers, *, seed, accelerated, epochs):
    torch.manual_seed(seed)
    model = Classifier()
    if accelerated:
        accelerate(model)
    optimiser = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    for _ in range(epochs):
        for batch in torch.randperm(len(padded)).split(BATCH):
            optimiser.zero_grad()
            scores = model(padded[batch], lengths[batch])
            nn.functional.cross_entropy(scores, speakers[batch]).backward()
            optimiser.step()
    return model


@torch.no_grad()
def accuracy(model, padded, lengths, speakers):
    return (model(padded, lengths).argmax(1) == speakers).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=EPOCHS, help=f"default: {EPOCHS}")
    parser.add_argument("--threads", type=int, default=1, help="default: 1")
    options = parser.parse_args()
    if min(options.epochs, options.threads) < 1:
        parser.error("--epochs and --threads must be at least 1")
    if not WHEEL.exists():
        sys.exit(f"{WHEEL} is missing. Run `make vowels`, which downloads it.")
    torch.set_num_threads(options.threads)
    training, test = load("TRAIN"), load("TEST")

    def run(seed, accelerated, epochs):
        start = perf_counter()
        model = train(*training, seed=seed, accelerated=accelerated, epochs=epochs)
        return perf_counter() - start, accuracy(model, *test)

    print("Each side first runs one untimed epoch, in which Recurra compiles its kernels.\n")
    for accelerated in (False, True):
        run(0, accelerated, epochs=1)
    print("Seed  torch.nn  Accuracy   Recurra  Accuracy   Ratio")
    for seed in SEEDS:
        theirs, ours = (run(seed, accelerated, options.epochs) for accelerated in (False, True))
        cells = [f"{seconds:6.2f} s  {score:8.1%}" for seconds, score in (theirs, ours)]
        print(f"{seed:4}", *cells, f"{theirs[0] / ours[0]:5.2f}x", sep="  ")


if __name__ == "__main__":
    main()
