"""A pretrained model says the same with opforge.epilogue in place of its residual adds and norms."""

import pytest

import opforge

torch = pytest.importorskip("torch")

MODEL = "google-t5/t5-small"
PROMPTS = [
    "translate English to German: The house is wonderful.",
    "translate English to French: I have two cats and a dog.",
]


@pytest.fixture(scope="module")
def load():
    transformers = pytest.importorskip("transformers")

    def load(dtype):
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
            model = transformers.T5ForConditionalGeneration.from_pretrained(MODEL, dtype=dtype)
        except OSError as error:
            pytest.skip(f"{MODEL} cannot be loaded: {error}")
        return tokenizer, model.requires_grad_(False)

    return load


@pytest.fixture(autouse=True)
def one_thread():
    """torch's threads spin for one another, which on busy cores takes ten times as long."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class FusedNorm:
    """One of T5's norms, together with the residual add before it.

    A sublayer ends in `hidden + dropout(branch)`. This object stands in for that dropout's result, so that it is given
    the add, and it keeps the normed sum until the next sublayer asks for it.
    """

    def __init__(self, norm, calls):
        self.plain = norm.forward
        self.calls = calls
        self.stage = {"norm": "rms", "norm_weight": norm.weight, "eps": norm.variance_epsilon, "rounding": "each"}
        self.added = None

    def dropout(self, branch):
        self.branch = branch
        return self

    def __radd__(self, hidden):
        self.added = opforge.epilogue(self.branch, residual=hidden, **self.stage)
        assert torch.equal(self.added.residual, hidden + self.branch)
        return self.added.residual

    def norm(self, hidden):
        if self.added is None:  # A stack's first norm follows no add.
            normed = opforge.epilogue(hidden, **self.stage).out
        else:
            assert hidden is self.added.residual
            normed = self.added.out
        self.calls.append((self.added is not None, normed, self.plain(hidden)))
        return normed


def fuse(model):
    """Returns a list that gains, for each norm that runs: whether it took an add, its result, and T5's own."""
    calls = []
    for stack in (model.encoder, model.decoder):
        sublayers = [sublayer for block in stack.block for sublayer in block.layer]
        norms = [sublayer.layer_norm for sublayer in sublayers] + [stack.final_layer_norm]
        for before, norm in zip([None, *sublayers], norms, strict=True):
            fused = FusedNorm(norm, calls)
            norm.forward = fused.norm
            if before is not None:
                before.dropout.forward = fused.dropout
    return calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
def test_t5_generates_the_same_tokens(load, dtype):
    tokenizer, model = load(dtype)
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    expected = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    calls = fuse(model)
    tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)

    assert tokens.tolist() == expected.tolist()
    assert tokenizer.decode(tokens[0], skip_special_tokens=True) == "Das Haus ist wunderbar."

    # The encoder's 6 blocks have two sublayers and run once. The decoder's have three, and run for each token.
    took_an_add, ours, theirs = zip(*calls, strict=True)
    steps = tokens.shape[1] - 1
    assert list(took_an_add) == [False] + [True] * 12 + ([False] + [True] * 18) * steps

    # Tokens forgive small errors, so each norm is also held against T5's own. Only the order of a row's sum differs.
    ours = torch.cat([normed.flatten() for normed in ours])
    theirs = torch.cat([normed.flatten() for normed in theirs])
    torch.testing.assert_close(ours, theirs, rtol=4 * torch.finfo(dtype).eps, atol=0)
    if dtype == torch.bfloat16:  # With one rounding in place of each, a quarter of the elements would differ.
        assert (ours != theirs).float().mean() < 1e-3
