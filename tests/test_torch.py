"""torch tensors: on the emulator from the CPU, and with streams and graphs on a GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import F32, skip_unless_free

import opforge
from opforge import split_k_reduce

torch = pytest.importorskip("torch")
gpu = pytest.mark.gpu


@pytest.fixture
def place(device):
    return "cpu" if device.is_host else "cuda"


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, torch.complex64, torch.int32])
def test_the_result_is_a_tensor_beside_the_input(place, kind):
    out = split_k_reduce(torch.ones(3, 5, 8, dtype=kind, device=place)[:, 1:, 1:])
    assert (out.dtype, out.device.type, out.shape) == (kind, place, (4, 7)) and (out == 3).all()


def test_a_torch_dtype_names_the_output(place):
    assert split_k_reduce(torch.ones(2, 8, device=place), out_dtype=torch.bfloat16).dtype == torch.bfloat16


def test_a_gradient_is_never_dropped_silently(place):
    w = torch.ones(2, 8, device=place, requires_grad=True)
    with torch.no_grad():
        assert (split_k_reduce(w) == 2).all()
    with pytest.raises(ValueError, match="workspace requires a gradient"):
        split_k_reduce(w)


def test_a_tangent_is_never_dropped_silently(place):
    w = torch.ones(2, 8, device=place)
    split_k_reduce(w)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="requires a gradient"):
        split_k_reduce(torch.autograd.forward_ad.make_dual(w, w))


def test_a_repeated_call_notices_every_change(place):
    op, memory = opforge.Manifest().get(F32), torch.arange(200.0, device=place)
    w, out = memory[:32].view(2, 4, 4), torch.empty(4, 4, device=place)
    negated = memory[:64].view(torch.complex64).view(2, 4, 4)
    for changed in (w, w, memory[1:33].view(2, 4, 4), w.transpose(1, 2), negated.imag, w):
        for alpha in (1, 1, 2):
            assert torch.equal(op(changed, out=out, alpha=alpha), alpha * changed.sum(0))
    wrong = [(w, w[1]), (w.double(), out), (w, out[:3]), (negated.conj().imag, out), (w.clone().requires_grad_(), out)]
    for workspace, destination in wrong:
        with pytest.raises(opforge.OpforgeError):
            op(workspace, out=destination, alpha=2)


def test_autograd_notices_an_overwritten_output(place):
    op, w, out = opforge.get(F32), torch.ones(2, 8, device=place), torch.ones(8, device=place)
    for overwrite in (lambda: op(w, out=out), lambda: op(w, out=out), op.bind(w, out=out)):
        loss = (torch.ones(8, device=place, requires_grad=True) * out).sum()
        overwrite()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        assert (op(w, out=torch.ones(8, device=place)) == 2).all()


def test_a_negated_view_is_refused_after_a_good_call_of_the_same_layout(place):
    w, z = torch.ones(2, 4, 8, device=place), torch.full((4,), 10j, device=place)
    assert (split_k_reduce(w, bias=z.imag[:, None]) == 12).all()
    with pytest.raises(ValueError, match="bias is a lazily conjugated or negated view"):
        split_k_reduce(w, bias=z.conj().imag[:, None])
    split_k_reduce(w)
    with pytest.raises(ValueError, match="workspace is a lazily conjugated or negated view"):
        split_k_reduce(torch._neg_view(w))


@pytest.mark.parametrize("offset", [0, 64])
@pytest.mark.parametrize("freed", ["workspace", "out"])
def test_a_freed_storage_is_never_launched_on(place, freed, offset):
    workspace, out = (torch.ones(offset + size, device=place)[offset:] for size in (16, 8))
    arrays = {"workspace": workspace.view(2, 8), "out": out}
    launch = opforge.get(F32).bind(**arrays)
    split_k_reduce(**arrays)
    arrays[freed].untyped_storage().resize_(0)
    for call in (launch, lambda: split_k_reduce(**arrays), lambda: opforge.Manifest().get(F32)(**arrays)):
        with pytest.raises(ValueError, match=f"{freed} has no memory"):
            call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w, out: w.transpose_(1, 2), "workspace has another type, shape, strides"),
        (lambda w, out: w.resize_(1, 8, 8), "workspace has another type, shape, strides"),
        (lambda w, out: setattr(w, "data", w.view(torch.int32)), "workspace has another type"),
        (lambda w, out: w.requires_grad_(), "workspace requires a gradient"),
        (lambda w, out: out.t_(), "out has another type, shape, strides"),
        (lambda w, out: setattr(out, "data", torch.zeros_like(out)), "out has other memory"),
    ],
)
def test_a_bound_launch_refuses_arrays_that_have_changed(place, change, message):
    w = torch.ones(2, 8, 8, device=place)
    launch = opforge.get(F32).bind(w)
    change(w, launch())
    with pytest.raises(ValueError, match=message):
        launch()


def _make_fx(**options):
    from torch.fx.experimental.proxy_tensor import make_fx

    return lambda call, w: make_fx(call, **options)(w)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "tracer",
    [
        _make_fx(),
        _make_fx(pre_dispatch=True),
        _make_fx(tracing_mode="fake"),
        lambda call, w: torch.jit.trace(call, w),
        lambda call, w: torch.vmap(call)(w[None]),
        lambda call, w: torch.func.functionalize(call)(w),
        lambda call, w: torch.func.functionalize(lambda both: call(both[1]))(torch.stack([w, w])),
        lambda call, w: torch.func.grad(lambda w: call(w.detach()).sum())(w),
    ],
)
def test_tracers_that_would_miss_the_launch_are_refused_after_a_good_call(place, tracer):
    def call(w):
        return split_k_reduce(w)

    call(w := torch.ones(2, 8, device=place))
    with pytest.raises(TypeError, match="being traced"):
        tracer(call, w)


def test_a_bound_launch_is_not_traced_either():
    launch = opforge.get(F32).bind(w := torch.ones(2, 8))
    with pytest.raises(TypeError, match="being traced"):
        _make_fx()(lambda w: launch(), w)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_placeholder_is_not_taken_for_an_output():
    split_k_reduce(w := torch.ones(2, 8))
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(TypeError, match="no memory"):
        split_k_reduce(w)


def test_a_mode_that_only_watches_is_no_obstacle():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False), torch.device("cpu"):
        assert (split_k_reduce(torch.ones(2, 8)) == 2).all()


def test_tensors_whose_memory_is_not_their_value_are_refused():
    w = torch.ones(2, 8, dtype=torch.complex64)
    split_k_reduce(w)
    for tensor, cause in ((w.conj(), "resolve_conj"), (w.to_sparse(), "sparse"), (w.to("meta"), "meta")):
        with pytest.raises(ValueError, match=cause):
            split_k_reduce(tensor)


@gpu
@pytest.mark.parametrize("explicit", [False, True])
def test_work_goes_on_the_current_or_given_stream_without_waiting(explicit):
    w, stream = torch.zeros(4, 1024, device="cuda"), torch.cuda.Stream()
    launch = opforge.get(F32).bind(w)
    with torch.cuda.stream(stream):
        split_k_reduce(w.fill_(0))
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        w.fill_(1)
        results = [] if explicit else [split_k_reduce(w), launch()]
    results += [split_k_reduce(w, stream=s) for s in (stream, stream.cuda_stream)] if explicit else []
    assert not stream.query()
    stream.synchronize()
    assert all((result == 4).all() for result in results)


@gpu
def test_a_graph_replays_with_new_data_even_if_it_held_the_first_call():
    w, alpha = torch.ones(41, 3, 6, device="cuda", dtype=torch.float64), torch.ones(1, device="cuda").double()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = split_k_reduce(w, alpha=alpha)
    w.fill_(2), alpha.fill_(3)
    graph.replay()
    assert (out == 246).all()


@gpu
def test_new_threads_with_their_own_streams():
    op, inputs = opforge.Manifest().get(F32), [torch.full((3, 512), float(v), device="cuda") for v in range(8)]
    outs, streams = torch.zeros(8, 200, 512, device="cuda"), [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda v: [op(inputs[v], out=out, stream=streams[v]) for out in outs[v]], range(8)))
    torch.cuda.synchronize()
    assert all((outs[v] == 3 * v).all() for v in range(8))


@gpu
def test_another_current_context_is_left_as_it_was():
    from cuda.bindings import driver

    w, out = torch.ones(2, 8, device="cuda"), torch.zeros(8, device="cuda")
    _, other = driver.cuCtxCreate(None, 0, driver.cuDeviceGet(0)[1])
    try:
        opforge.get(F32)(w, out=out, stream=0)
        assert driver.cuCtxGetCurrent()[1] == other
    finally:
        driver.cuCtxDestroy(other)
    assert (out == 2).all()


@gpu
def test_more_than_2_to_the_32_bytes_and_elements():
    skip_unless_free(gigabytes=32)
    for shape, config in (((3, 32768, 32768), None), ((1, 2**32 + 8), "registers_t256_v1_r4_d4")):
        w = torch.empty(shape, dtype=torch.float16, device="cuda")
        for k, value in enumerate((1, 2, 4) if shape[0] == 3 else (7,)):
            w[k] = value
        assert (split_k_reduce(w, config=config) == 7).all()


@gpu
def test_an_output_too_large_for_the_gpu():
    with pytest.raises(ValueError, match="no room"):
        split_k_reduce(torch.ones(1, device="cuda").expand(2, 2**19, 2**19))


@gpu
def test_every_spelling_of_a_stream():
    from cuda.core import Device

    w, side = torch.ones(2, 8, device="cuda"), torch.Stream("cuda")
    Device(0).set_current()
    for stream in (1, 2, Device(0).default_stream, side, torch.accelerator.current_stream()):
        torch.cuda.synchronize()
        out = split_k_reduce(w, stream=stream)
        torch.cuda.synchronize()
        assert (out == 2).all()
    with side:
        torch.cuda._sleep(10**9)
        w.fill_(2)
    out = split_k_reduce(w, stream=side)
    side.synchronize()
    assert (out == 4).all()


@gpu
def test_a_bound_output_outlives_a_launch_that_is_pending_on_another_stream():
    w, side = torch.ones(2, 1 << 20, device="cuda"), torch.cuda.Stream()
    launch = opforge.get(F32).bind(w)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        launch()
    del launch
    others = [torch.zeros(1 << 20, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    assert not any(each.any() for each in others)


@gpu
def test_a_bound_output_is_not_written_before_its_memory_is_free():
    w, side = torch.ones(2, 1 << 20, device="cuda"), torch.cuda.Stream()
    split_k_reduce(w)
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    torch.zeros(1 << 20, device="cuda")
    launch = opforge.get(F32).bind(w)
    with torch.cuda.stream(side):
        out = launch()
    torch.cuda.synchronize()
    assert (out == 2).all()


@gpu
def test_collecting_an_unclosed_team_leaves_a_capture_whole(monkeypatch):
    monkeypatch.delenv("OPFORGE_DEVICE")
    team, w, graph = opforge.Team.local(2), torch.ones(2, 8, device="cuda"), torch.cuda.CUDAGraph()
    team.allreduce(w)
    with torch.cuda.graph(graph):
        out = split_k_reduce(w)
        del team
        gc.collect()
    graph.replay()
    assert (out == 2).all()
