"""What only a real card can show: graphs, streams, races, reduced precision and large offsets."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_support import each_form, needs_card, on_host  # noqa: F401
from support import assert_close, assert_same_bits
from torch.nn.utils.rnn import pack_padded_sequence

import recurra as rc
import recurra.torch

pytestmark = needs_card


@pytest.fixture(autouse=True)
def _float32(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")


def pair(kind, *sizes, **options):
    """Ours, and torch.nn's in float64."""
    ours = getattr(recurra.torch, kind)(*sizes, **options).cuda()
    reference = getattr(torch.nn, kind)(*sizes, **options).cuda().double()
    reference.load_state_dict(ours.state_dict())
    return ours, reference


def train(layer, x, lengths=None):
    x = x.to(layer.weight_ih_l0.dtype).detach().requires_grad_()
    given = x if lengths is None else pack_padded_sequence(x, lengths, enforce_sorted=False)
    with rc.backend("triton"):
        outputs = layer(given)[0]
    outputs = outputs if lengths is None else outputs.data
    return on_host([outputs, *torch.autograd.grad(outputs.sin().sum(), [x, *layer.parameters()])])


@pytest.mark.parametrize(
    ("kind", "hidden"), [("LSTM", 128), ("GRU", 77), ("RNN", 200), ("GRU", 517)]
)
def test_calls_of_many_sizes_share_their_kernels_and_graphs(kind, hidden):
    ours, reference = pair(kind, 19, hidden, bidirectional=True)
    with torch.inference_mode(), rc.backend("triton"):
        ours(torch.zeros(9, 7, 19, device="cuda"))
    for steps, batch in [(75, 7), (42, 8), (1, 7), (3, 1), (33, 300), (4, 2000)]:
        x = torch.randn(steps, batch, 19, device="cuda")
        for lengths in (None, torch.randint(1, steps + 1, [batch])):
            found = train(ours, x, lengths)
            assert_close(found, train(reference, x, lengths), 3e-5)
            assert_same_bits(train(ours, x, lengths), found)
        for layer in (ours, reference):
            layer.weight_hh_l0.data *= 0.9


def test_graphs_outlive_other_graphs_and_the_allocators_cache():
    ours, reference = pair("GRU", 19, 517, bidirectional=True)
    for batch in (1, 2, 4, 8, 16, 24, 24, 32, 24):
        x = torch.randn(9, batch, 19, device="cuda")
        assert_close(train(ours, x), train(reference, x), 3e-5)
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


@pytest.mark.usefixtures("each_form")
def test_threads_and_streams():
    ours, reference = pair("LSTM", 19, 128, bidirectional=True)
    inputs = torch.randn(8, 40, 5, 19, device="cuda")
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(streams[number % 2]):
            return [train(ours, inputs[number]) for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        for x, found in zip(inputs, list(pool.map(work, range(8))), strict=True):
            assert_close(found, [train(reference, x)] * 5, 3e-5)


@pytest.mark.usefixtures("each_form")
def test_a_call_can_be_captured():
    ours, _ = pair("LSTM", 19, 128, bidirectional=True)
    x, lengths = torch.randn(12, 3, 19, device="cuda"), torch.tensor([12, 3, 7], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), rc.backend("triton"):
        ours(x, lengths=lengths)
        with torch.cuda.graph(graph):
            outputs, _ = ours(x, lengths=lengths)
            with pytest.raises(rc.ArgumentError, match="a CUDA graph cannot capture"):
                ours(x, lengths=[1, 2, 3])
        x.normal_()
        lengths.copy_(torch.tensor([0, 12, 5]))
        graph.replay()
        assert_close(on_host(outputs), on_host(ours(x, lengths=lengths)[0]))


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_reduced_precision_follows_the_switches(precision, monkeypatch):
    ours, reference = pair("GRU", 19, 517, bidirectional=True)
    x = torch.randn(20, 64, 19, device="cuda")
    expected, full = train(reference, x), train(ours, x)
    assert_close(full, expected, 3e-5)
    if precision == "tf32":
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bfloat16"):
        found = train(ours, x)
    assert found[0].dtype is torch.float32
    assert_close(found, expected, 3e-3 if precision == "tf32" else 3e-2)
    assert (found[0] - full[0]).abs().max() > (1e-5 if precision == "tf32" else 5e-4)


@pytest.mark.usefixtures("each_form")
def test_offsets_past_32_bits():
    steps, batch, width = 2100, 4096, 256
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("it needs 20 GiB on the card")
    x = torch.zeros(steps, batch, width, device="cuda")
    x[-1, -1], x[0, -1] = 2, 3
    with rc.backend("triton"):
        sums, final = rc.scan(lambda _, x, h: (h + x, h + x), (), x, torch.zeros_like(x[0]))
    assert sums[-1, -1].eq(5).all()
    assert final.sum() == 5 * width
    assert sums[:, -1].sum() == (3 * steps + 2) * width


def test_tritons_kernels_run_only_when_asked_for():
    def kernels(layer, *arguments, **options):
        return type(layer(*arguments, **options)[0].grad_fn).__name__

    x = torch.randn(30, 4, 19, device="cuda")
    resets = torch.zeros(30, 4, dtype=torch.bool, device="cuda")
    wide = recurra.torch.GRU(19, 517, bidirectional=True).cuda()
    assert kernels(wide, x).startswith("Cudnn")
    assert not kernels(wide, x, resets=resets).startswith("Recurra")
    assert "the interpreter runs this" in rc.explain(lambda _, x, h: (h, h + x), (), x, x[0])
    with rc.backend("triton"):
        assert kernels(wide, x).startswith("Recurra")
