"""examples/decode_step.py at a small size. Its Triton kernels need a GPU; the rest runs on the emulator too."""

import importlib
import sys
from functools import partial
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def example(monkeypatch):
    """Imports a file of the examples, as they do one another."""
    monkeypatch.syspath_prepend(EXAMPLES)
    yield importlib.import_module
    for path in EXAMPLES.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def on_the_emulator(example, monkeypatch):
    monkeypatch.setattr(example("machine"), "ON_GPU", False)
    monkeypatch.setattr(example("machine"), "DEVICE", "cpu")
    return example("decode_step")


def test_the_example_checks_itself_on_the_emulator(on_the_emulator, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["decode_step.py", "--batch=3"])
    on_the_emulator.main()
    assert capsys.readouterr().out.splitlines()[-1].startswith("| opforge |")


def test_partitions_give_the_same_logits_and_a_lost_one_is_noticed(on_the_emulator):
    step = on_the_emulator

    def in_halves(x, weight):
        halves = zip(x.float().chunk(2, dim=1), weight.float().chunk(2, dim=1), strict=True)
        return torch.stack([left @ right.T for left, right in halves])

    def losing_a_half(x, weight):
        return in_halves(x, weight) * torch.tensor([1, 0]).view(2, 1, 1)

    model = step.Model(step.llama.SHAPES["tiny"], 3, "cpu")
    split = step.Gemms(*[in_halves] * len(step.Gemms._fields))
    choices = {"split": split, "lossy": split._replace(output=losing_a_half)}
    steps = {name: partial(step.opforge_step, model, gemms) for name, gemms in choices.items()}
    results = step.compare(model, steps)
    assert results["split"].is_right
    assert not results["lossy"].is_right


@pytest.fixture
def kernels(example):
    pytest.importorskip("triton")
    if not example("machine").ON_GPU:
        pytest.skip("needs torch with a GPU that has bf16")
    return example("decode_kernels")


@pytest.mark.gpu
def test_the_example_checks_itself_on_a_gpu(kernels, python):
    printed = python(EXAMPLES / "decode_step.py", "--model=tiny", "--batch=3", "--compile", "default").stdout
    assert "| torch.compile, default |" in printed
    assert "| opforge |" in printed


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "k"), [(1, 1024), (1, 4096), (3, 1024), (40, 1024)])
def test_every_split_k_gemm(kernels, m, k):
    x = torch.randn(m, k, device="cuda").bfloat16()
    weight = torch.randn(1536, k, device="cuda").bfloat16()
    exact = x.double() @ weight.double().T
    for gemm in kernels.split_k_choices(m, *weight.shape):
        product = gemm(x, weight).double().view(-1, *exact.shape).sum(0)
        torch.testing.assert_close(product, exact, rtol=2**-8, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "context"), [(1, 1), (2, 300), (80, 129)])
def test_attention_and_its_write_to_the_cache(kernels, example, batch, context):
    llama = example("llama")
    shape = llama.SHAPES["tiny"]._replace(context=context)
    ours, plain = llama.Model(shape, batch, "cuda").caches[0], llama.Model(shape, batch, "cuda").caches[0]
    qkv = torch.randn(batch, 2 * shape.width, device="cuda").bfloat16()
    torch.testing.assert_close(kernels.attend(qkv, ours), llama.attend(qkv, plain), rtol=2**-7, atol=5e-3)
    torch.testing.assert_close(ours, plain)
