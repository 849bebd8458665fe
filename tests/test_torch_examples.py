"""The PyTorch examples give what torch.nn gives. Their times are printed, never asserted."""

import socket
import subprocess
import sys

import pytest
import torch
from support import require

import recurra.torch
from examples import distributed, recurrent_ppo, vowels

PROCESSES, STEPS = 2, 3


def table_of(*arguments):
    """The words in each row of the table that ends an example's output."""
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return [line.split() for line in result.stdout.split("\n\n")[-1].splitlines()[1:]]


@pytest.fixture
def _loopback(monkeypatch):
    """Otherwise gloo uses whichever interface the host's name resolves to."""
    name = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", name)


def test_vowels_reach_the_same_accuracy():
    require(vowels.WHEEL)
    rows = table_of(vowels.__file__, "--epochs", "4")
    assert len(rows) == len(vowels.SEEDS)
    for row in rows:
        theirs, ours = (float(word[:-1]) for word in row if word.endswith("%"))
        assert ours == pytest.approx(theirs, abs=0.6)  # Two utterances.
        assert ours > 3 * 100 / vowels.SPEAKERS


def test_recurrent_ppo_has_the_same_gradients():
    assert recurrent_ppo.gradient_difference(recurrent_ppo.RecurraPolicy) < recurrent_ppo.TOLERANCE


def test_recurrent_ppo_without_resets_has_other_gradients():
    class Unforgetting(recurrent_ppo.RecurraPolicy):
        def _process_sequence(self, features, states, starts, lstm):
            return super()._process_sequence(features, states, 0 * starts, lstm)

    assert recurrent_ppo.gradient_difference(Unforgetting) > 100 * recurrent_ppo.TOLERANCE


def weights_and_gradients(model):
    """Adam hides a gradient's scale, so the weights alone would not show a wrong average."""
    return {name: (weight.detach(), weight.grad) for name, weight in model.named_parameters()}


def train_one_share(rank, folder):
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, world_size=PROCESSES, rank=rank)
    model, _ = distributed.train(STEPS, accelerated=True)
    assert type(model.gru) is recurra.torch.GRU
    torch.save(weights_and_gradients(model), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("_loopback")
@pytest.mark.soak
def test_two_processes_match_one_on_the_whole_batch(tmp_path):
    torch.multiprocessing.spawn(train_one_share, (tmp_path,), PROCESSES)
    for accelerated in (False, True):
        expected = weights_and_gradients(distributed.train(STEPS, accelerated)[0])
        for rank in range(PROCESSES):
            torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


@pytest.mark.usefixtures("_loopback")
def test_torchrun_starts_the_distributed_example():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    (row,) = table_of(*torchrun, "--nproc-per-node", "2", distributed.__file__, "--steps", "5")
    processes, _, _, their_loss, _, _, our_loss, _ = row
    assert processes == "2"
    assert float(our_loss) == pytest.approx(float(their_loss), abs=1e-3)
