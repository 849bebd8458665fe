"""Train a character model on the lines of a text, then stream a sample from it."""

import argparse
import re
import sys
import time
from collections import Counter
from pydoc_data.topics import topics

import numpy as np
import optree
from tqdm import tqdm

import recurra as rc

EMBEDDING, HIDDEN, BATCH, LEARNING_RATE = 32, 256, 32, 0.01
# These bound time and memory, whatever the text.
LONGEST_TEXT, LONGEST_LINE, LARGEST_ALPHABET, MOST_HELD_OUT = 2_000_000, 200, 256, 300
FEWEST_LINES = 20
NEWLINE, UNKNOWN = 0, 1


def cell(p, character, state):
    """One step of one line: from a one-hot character to the log-probabilities of the next.

    This is the whole model. Its gradient and its kernels are compiled from it.
    """
    h, state = rc.cells.gru(p["gru"], character @ p["embedding"], state)
    return rc.log_softmax(h @ p["readout"] + p["bias"]), state


def new_model(alphabet_size, random):
    gru = rc.GRU(EMBEDDING, HIDDEN, seed=random).params
    params = {
        "embedding": random.standard_normal((alphabet_size, EMBEDDING), np.float32),
        "gru": {name.removesuffix("_l0"): array for name, array in gru.items()},
        "readout": np.zeros((HIDDEN, alphabet_size), np.float32),
        "bias": np.zeros(alphabet_size, np.float32),
    }
    return rc.Layer(cell, params, np.zeros(HIDDEN, np.float32))


class Adam:
    """Updates a nest of arrays in place."""

    def __init__(self, params):
        self.params, self.steps = optree.tree_leaves(params), 0
        self.moments = [(np.zeros_like(each), np.zeros_like(each)) for each in self.params]

    def update(self, gradients, rate):
        self.steps += 1
        rate *= (1 - 0.999**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        leaves = zip(self.params, optree.tree_leaves(gradients), self.moments, strict=True)
        for param, gradient, (mean, square) in leaves:
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            param -= rate * mean / (np.sqrt(square) + 1e-8)


def inputs_and_targets(lines, one_hot):
    # Each line ends in a newline, so rolling them all by one also starts each with a newline.
    targets = one_hot[lines.values]
    return rc.Ragged(np.roll(targets, 1, axis=0), lines.offsets), targets


def bits_per_character(log_probabilities, targets):
    return -(log_probabilities.values * targets).sum() / len(targets) / np.log(2)


def train(model, lines, one_hot, random, seconds, steps):
    adam, start, done = Adam(model.params), time.monotonic(), 0
    with tqdm(total=100, desc="Training", bar_format="{l_bar}{bar}| {elapsed}{postfix}") as bar:
        while done < 1:
            batch = lines[random.integers(len(lines), size=BATCH)]
            inputs, targets = inputs_and_targets(batch, one_hot)
            (outputs, _), pullback = model.vjp(inputs, wrt="params")
            gradients = pullback(rc.Ragged(-targets / len(targets), batch.offsets))
            adam.update(gradients.params, LEARNING_RATE * (1 - done))

            done = min(1, max(adam.steps / steps, (time.monotonic() - start) / seconds))
            loss = bits_per_character(outputs, targets)
            bar.set_postfix_str(f"step {adam.steps}, loss {loss:.2f} bits", refresh=False)
            bar.update(int(100 * done) - bar.n)


def sample(model, one_hot, random, length=600, temperature=0.5):
    """Yield `length` character codes, and then the rest of the line."""
    frozen, code, state = model.freeze(), NEWLINE, None
    for count in range(length + LONGEST_LINE):
        # Training starts each line from the initial state.
        outputs, state = frozen.step(one_hot[[code]], None if code == NEWLINE else state)
        code = np.argmax(outputs[0] / temperature + random.gumbel(size=len(one_hot)))
        if code == NEWLINE and count >= length:
            return
        yield code


def python_reference():
    """The sentences of the language reference that `help` shows, one to a line."""
    paragraphs = (" ".join(each.split()) for each in "\n\n".join(topics.values()).split("\n\n"))
    sentences = (each for paragraph in paragraphs for each in re.split(r"(?<=\.) ", paragraph))
    return "\n".join(each for each in sentences if re.fullmatch(r"[A-Z][^=>|+]+\.", each))


def read_lines(path):
    try:
        with open(path, encoding="utf-8-sig") as file:
            return distinct_lines(file.read(LONGEST_TEXT))
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError:
        sys.exit(f"Cannot read {path}: it is not UTF-8 text.")


def distinct_lines(text):
    """Long lines are cut up. Repeats go, or held-out lines could also be trained on."""
    pieces = re.findall(rf"\S.{{0,{LONGEST_LINE - 1}}}", text)
    return list(dict.fromkeys(pieces))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", help="a UTF-8 file; default: Python's language reference")
    add("--seconds", type=float, default=20, help="train for at most this long; default: 20")
    add("--steps", type=int, default=2000, help="and on at most this many batches; default: 2000")
    options = parser.parse_args()
    if not (options.seconds > 0 and options.steps > 0):
        parser.error("--seconds and --steps must be positive")

    text = read_lines(options.text) if options.text else distinct_lines(python_reference())
    if len(text) < FEWEST_LINES:
        sys.exit(f"{options.text} is too short: {len(text)} distinct lines, need {FEWEST_LINES}.")
    common = Counter("".join(text)).most_common(LARGEST_ALPHABET - 2)
    alphabet = ["\n", "\N{REPLACEMENT CHARACTER}", *(character for character, _ in common)]
    codes = {character: code for code, character in enumerate(alphabet)}
    lines = rc.Ragged.from_list([codes.get(each, UNKNOWN) for each in f"{line}\n"] for line in text)
    print(f"{len(lines):,} lines, {len(lines.values):,} characters", flush=True)

    random, one_hot = np.random.default_rng(0), np.eye(len(alphabet), dtype=np.float32)
    order, held_out = random.permutation(len(lines)), min(len(lines) // 20, MOST_HELD_OUT)
    model = new_model(len(alphabet), random)
    train(model, lines[order[held_out:]], one_hot, random, options.seconds, options.steps)

    inputs, targets = inputs_and_targets(lines[order[:held_out]], one_hot)
    outputs, _ = model(inputs)
    print(f"Held-out loss: {bits_per_character(outputs, targets):.2f} bits per character\n")
    for code in sample(model, one_hot, random):
        print(alphabet[code], end="", flush=True)
    print()


if __name__ == "__main__":
    main()
