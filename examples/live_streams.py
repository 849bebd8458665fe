"""Serve 200 live streams in one process, as they join, stall and leave. A tick is one call."""

import argparse
from time import perf_counter

import numpy as np

import recurra as rc

FEATURES, HIDDEN, BANDS = 64, 128, 32
FRAME_SECONDS = 0.01
# The odds, in each tick, that a free slot is taken, that a frame is late, and that a stream ends.
JOINING, STALLING, LEAVING = 0.2, 0.05, 0.005
WATCHED_SLOTS = 3


def denoiser(p, x, h):
    """Linear, GRU, Linear: a gain for each frequency band of one frame."""
    y, h = rc.cells.gru(p["gru"], rc.relu(x @ p["input"] + p["input_bias"]), h)
    return rc.sigmoid(y @ p["output"] + p["output_bias"]), h


def make_layer(random):
    """Random weights stand in for trained ones."""

    def weight(*shape):
        return random.normal(0, HIDDEN**-0.5, shape).astype(np.float32)

    gru = rc.GRU(HIDDEN, HIDDEN, seed=random)
    params = {
        "input": weight(FEATURES, HIDDEN),
        "input_bias": weight(HIDDEN),
        "gru": {name.removesuffix("_l0"): array for name, array in gru.params.items()},
        "output": weight(HIDDEN, BANDS),
        "output_bias": weight(BANDS),
    }
    return rc.Layer(denoiser, params, np.zeros(HIDDEN, np.float32))


def traffic(random, slots, ticks):
    """For each tick: a frame for each slot, which of them have arrived, and who is new."""
    taken = np.zeros(slots, bool)
    for tick in range(ticks):
        taken &= random.random(slots) >= LEAVING
        joined = ~taken & (random.random(slots) < (JOINING if tick else 1))
        taken |= joined
        arrived = taken & (random.random(slots) >= STALLING)
        frames = random.standard_normal((slots, FEATURES), np.float32)
        frames[~arrived] = np.nan  # Whatever lies in an idle slot reaches no result.
        yield frames, arrived, joined


def serve(frozen, ticks, slots):
    """The seconds that each tick took, and the (frame, gains) pairs of a few streams."""
    state, seconds, streams, watched = frozen.initial_state(slots), [], [], {}
    for frames, arrived, joined in ticks:
        start = perf_counter()
        # A slot that is stalled or free keeps its state, and a newcomer's starts from zeros.
        gains, state = frozen.step(frames, state, mask=arrived, resets=joined)
        seconds.append(perf_counter() - start)

        for slot in range(min(slots, WATCHED_SLOTS)):
            if joined[slot]:
                watched[slot] = []
                streams.append(watched[slot])
            if arrived[slot]:
                watched[slot].append((frames[slot].copy(), gains[slot].copy()))
    return seconds, [stream for stream in streams if stream]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=200, help="default: 200")
    parser.add_argument("--ticks", type=int, default=1000, help="default: 1000")
    parser.add_argument("--threads", type=int, default=1, help="default: 1")
    options = parser.parse_args()
    if min(options.streams, options.ticks, options.threads) < 1:
        parser.error("--streams, --ticks and --threads must be at least 1")
    rc.set_num_threads(options.threads)
    random = np.random.default_rng(0)
    frozen = make_layer(random).freeze()

    ticks = traffic(random, options.streams, options.ticks)
    seconds, streams = serve(frozen, ticks, options.streams)
    print(f"{options.ticks} ticks of up to {options.streams} streams")
    for title, percentile in (("Median tick", 50), ("99th percentile", 99)):
        tick = np.percentile(seconds, percentile)
        share = f"{tick / FRAME_SECONDS:.1%} of a {FRAME_SECONDS * 1e3:.0f} ms frame"
        print(f"{title}: {tick * 1e3:.2f} ms, {share}")

    for stream in streams:
        frames, gains = map(np.array, zip(*stream, strict=True))
        alone, _ = frozen(frames[:, np.newaxis])
        np.testing.assert_array_equal(gains, alone[:, 0])
    print(f"{len(streams)} streams were run again alone, and gave the same bits.")


if __name__ == "__main__":
    main()
