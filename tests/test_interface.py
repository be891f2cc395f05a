"""Look-up, and what a wrong call gets."""

import copy
import inspect
import pickle
import re
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
from helpers import F32, PLAIN, PLAIN_NAMES, dtype

import opforge
from opforge.families.split_k import arguments
from opforge.generator import Family, element_type
from opforge.generator.operands import Unused, result_type
from opforge.manifest.operation import definition_of

W = np.ones((2, 3, 8), np.float32)
C = np.ones((3, 8), np.float32)
READ_ONLY = np.broadcast_to(C, C.shape)
BOTH = np.ones(32, np.float32)


def test_the_public_names():
    assert opforge.__all__ == [
        "Manifest",
        "OpforgeError",
        "Team",
        "benchmark",
        "cast_transpose",
        "device_header",
        "epilogue",
        "find",
        "get",
        "merge_attention",
        "profile",
        "quantize_blockwise",
        "reduce",
        "register_activation",
        "register_provider",
        "split_k_reduce",
    ]
    assert all(getattr(opforge, name) for name in opforge.__all__)
    assert " ".join(opforge.generator.__all__) == (
        "ArgumentError ArgumentTypeError Choice Definition Entry Family Field Flag Input Interval Launch Operands "
        "Option Output Parameters Plan Problem Scalar TVTiler Target Tensor Updated element_type expect_tensor"
    )
    assert " ".join(name for name in dir(opforge.Team) if name[0] != "_") == (
        "allgather allreduce close empty epilogue from_process_group handle local member reduce split_k_reduce "
        "synchronize"
    )


def test_there_are_twelve_plain_operations():
    assert len(PLAIN_NAMES) == 12


def test_an_unknown_name_offers_the_nearest():
    with pytest.raises(KeyError, match=f"nearest: {F32}") as caught:
        opforge.get(F32[:-1])
    assert isinstance(caught.value, opforge.OpforgeError)


def test_patterns_match_pieces_in_order_anywhere():
    assert [op.name for op in opforge.find("combination_cf64, ADD*tion_s32")] == [
        PLAIN + "cf64_cf64_cf64",
        PLAIN + "s32_s32_s32",
    ]
    assert opforge.find("s32*reduce") == []


@pytest.mark.parametrize("spelling", ["f16", np.float16, np.dtype("float16")])
def test_type_spellings(spelling):
    assert opforge.split_k_reduce(W, out_dtype=spelling).dtype == np.float16
    assert element_type(dtype("e4m3")).name == "e4m3"


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"workspace": W.astype(np.float64)}, TypeError, "workspace holds f64; this operation takes f32"),
        ({"workspace": W.astype(np.uint8)}, TypeError, "workspace holds uint8; this operation takes f32"),
        ({"workspace": W.astype(">f4")}, TypeError, "workspace: >f4"),
        ({"workspace": [[1.0]]}, TypeError, "workspace is of type list"),
        ({"workspace": np.ma.masked_array(W)}, TypeError, "workspace is a masked array"),
        ({"workspace": W[0, 0]}, ValueError, r"workspace has shape \(8,\)"),
        ({"workspace": np.zeros(65, np.uint8)[1:].view(np.float32).reshape(2, 8)}, ValueError, "not aligned"),
        ({"workspace": np.broadcast_to(W[0, 0, 0], (2, 2**23, 2**23))}, ValueError, "limit|no room"),
        ({"workspace": np.broadcast_to(W[0, 0, 0], (2, 2**19, 2**19))}, ValueError, "no room"),
        ({"out": C[:2]}, ValueError, r"out has shape \(2, 8\); it must be \(3, 8\)"),
        ({"out": C.astype(np.float16)}, TypeError, "out holds f16"),
        ({"out": READ_ONLY}, ValueError, "out is read-only"),
        ({"out": np.lib.stride_tricks.as_strided(BOTH, (3, 8), (8, 4))}, ValueError, "its elements overlap"),
        ({"out": W[1]}, ValueError, "out overlaps workspace"),
        ({"out": BOTH[:24].reshape(3, 8), "source": BOTH[8:].reshape(3, 8), "beta": 1}, ValueError, "overlaps source"),
        ({"out": C, "alpha": C[0, :1]}, ValueError, "out overlaps alpha"),
        ({"beta": 0.5}, ValueError, "no source"),
        ({"source": C.T}, ValueError, "source has shape"),
        ({"alpha": "2"}, TypeError, "alpha is of type str"),
        ({"alpha": 1j}, TypeError, "must be real"),
        ({"alpha": 1e60}, ValueError, "that f32 can hold"),
        ({"alpha": C}, ValueError, "one element"),
        ({"axis": 3}, ValueError, "axes -3 to 2"),
        ({"axis": 0.0}, TypeError, "pass an int"),
        ({"config": "registers"}, ValueError, "nearest: registers"),
        ({"workspace": W[:, :, :7], "config": "registers_t256_v4_r1_d4"}, ValueError, "loads 4 elements at once"),
        ({"pdl": "yes"}, TypeError, "pdl is 'yes'"),
        ({"stream": "main"}, TypeError, "stream is 'main'"),
        ({"gamma": 1}, TypeError, "gamma"),
    ],
)
def test_a_wrong_call_names_its_cause_and_writes_nothing(keywords, kind, message):
    op, good = opforge.Manifest().get(F32), {"workspace": W, "out": C.copy(), "alpha": 2.0, "beta": 0.0, "axis": 0}
    for _ in ("as the first call", "after good ones"):
        with pytest.raises(kind, match=message) as caught:
            op(**{"workspace": W} | keywords)
        assert isinstance(caught.value, opforge.OpforgeError)
        like_it = {"workspace": W} | {name: good[name] for name in keywords if name in good}
        op(**like_it)
        op(**like_it | {"workspace": W[:1]})
    assert (W == 1).all() and (C == 1).all() and (BOTH == 1).all()


def test_overlap_is_refused_after_a_good_call_of_the_same_shapes():
    opforge.get(F32)(W, out=C.copy())
    with pytest.raises(ValueError, match="overlaps"):
        opforge.get(F32)(W, out=W[0])


def test_split_k_reduce_names_the_types_that_it_has():
    with pytest.raises(TypeError, match="a workspace of f32 gives f16, f32, bf16, e4m3"):
        opforge.split_k_reduce(W, out_dtype="f64")
    with pytest.raises(ValueError, match="s32 can hold"):
        opforge.split_k_reduce(W.astype(np.int32), alpha=1.5)


def test_an_operation_can_be_copied_and_pickled():
    op = opforge.get(F32)
    assert copy.deepcopy(op) is op and pickle.loads(pickle.dumps(op)).name == F32


@pytest.mark.parametrize("outputs", [("out", "other"), None])
def test_a_result_pickles(outputs):
    result = result_type(outputs)(C, None) if outputs else opforge.cast_transpose(C, "f32")
    again = pickle.loads(pickle.dumps(result))
    assert type(again) is type(result) and (again.out == 1).all() and again[-1] is None


FUNCTIONS = {
    opforge.epilogue: PLAIN + "layernorm_block128_f32_f32_e4m3",
    opforge.split_k_reduce: F32,
    opforge.reduce: "axis_reduce_sum_f32_f32_f32",
    opforge.cast_transpose: "cast_transpose_f32_e4m3",
    opforge.quantize_blockwise: "quantize_transpose_vector_blockwise_f32_e4m3",
    opforge.merge_attention: "attention_merge_f32_f32_f32",
    opforge.Team.allreduce: "tile_sum_allreduce_f32",
    opforge.Team.reduce: "tile_sum_reduce_f32",
    opforge.Team.allgather: "tile_allgather_f32",
    opforge.Team.epilogue: "tile_allreduce_layernorm_block64_f32_f32_e4m3",
    opforge.Team.split_k_reduce: "tile_split_k_allreduce_f32_f32_f32",
}
OTHERS = opforge.get, opforge.find, opforge.register_activation, opforge.device_header
OTHERS += opforge.Team.local, opforge.Team.from_process_group, opforge.Team.member, opforge.Team.empty


@pytest.mark.parametrize("function", [*FUNCTIONS, *OTHERS], ids=lambda function: function.__qualname__)
def test_every_argument_is_named_typed_and_documented(function):
    for name, parameter in inspect.signature(function).parameters.items():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert name == "self" or (
            parameter.annotation is not parameter.empty and re.search(rf"\b{name}\b", function.__doc__)
        )


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__qualname__)
def test_a_function_takes_what_its_family_declares(function):
    declared, own = definition_of(opforge.get(FUNCTIONS[function])).operands, inspect.signature(function).parameters
    for operand in declared:
        if isinstance(operand, Unused) or operand.name in ("team", "root", "normed"):
            continue
        assert own[operand.name].default == declared.signature.parameters[operand.name].default


def test_a_misspelt_keyword_is_an_opforge_error():
    with pytest.raises(opforge.OpforgeError, match=r"'aplha'; its arguments are workspace, source, alpha"):
        opforge.split_k_reduce(W, aplha=2)


def test_a_source_with_no_beta_gets_one_warning():
    arguments._warn_of_ignored_source.cache_clear()
    op = opforge.Manifest().get(F32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        op(W, source=C, beta=0)
        assert not caught
        assert (op(W, source=C) == 2).all() and (op(W[:1], source=C) == 1).all()
    assert [str(warning.message)[:38] for warning in caught] == ["source is ignored, as there is no beta"]


@pytest.mark.parametrize("cuda", ["", " \n"])
def test_an_empty_activation_is_refused(cuda):
    with pytest.raises(ValueError, match="cuda is empty"):
        opforge.register_activation("nothing", cuda=cuda, reference=abs)


def test_a_card_that_is_too_old_is_named(monkeypatch):
    from opforge.runtime import device, gpu

    monkeypatch.setattr(gpu, "device_count", lambda: 1)
    monkeypatch.setattr(gpu, "current_ordinal", lambda: 0)
    monkeypatch.setattr(gpu, "_arch", lambda ordinal: 70)
    assert device.why_no_gpu.__wrapped__() == "GPU 0 is sm_70, and opforge needs sm_75 or later"
    with pytest.raises(opforge.OpforgeError, match="sm_70"):
        gpu.Gpu(0)


def test_a_taken_kind_is_refused():
    with pytest.raises(ValueError, match="'split_k' is already taken"):
        opforge.Manifest().register(Family("split_k", (), list))


def test_a_users_family_keeps_a_kind_or_name_that_opforge_took_later():
    manifest, name = opforge.Manifest(), "attention_merge_bf16_f32_bf16"
    theirs = copy.copy(definition_of(manifest.get(F32)))
    theirs.name = name
    manifest.register(Family("attention_merge", (), lambda: [theirs]))
    assert manifest.get(name).kind == "attention_merge" and definition_of(manifest.get(name)) is theirs
    assert manifest.get("attention_merge_f16_f32_f16").kind == "opforge_attention_merge"
    for kind, taken in (("attention_merge", "kind 'attention_merge'"), ("another", name)):
        with pytest.raises(ValueError, match=f"{taken}.* is already taken"):
            manifest.register(Family(kind, (), lambda: [theirs]))


@pytest.mark.parametrize(
    ("name", "is_free"),
    [
        (F32, False),
        ("reduce_add_linear_combination_geglu_f32_f32_f32", True),
        ("tile_sum_allreduce_bf16", False),
        ("tile_split_k_allreduce_f32_f32_f32", False),
        ("tile_split_k_allreduce_srelu_f32_f32_f32", True),
        ("tile_allreduce_residual_rmsnorm_bf16_f32_bf16", True),
        ("axis_reduce_max_bf16_f32_bf16", False),
        ("reduce_add_linear_combination_rmsnorm_bf16_f32_bf16", True),
        ("reduce_add_linear_combination_swiglu_each_bf16_f32_bf16", True),
    ],
)
def test_a_users_family_may_take_only_the_names_that_came_later(name, is_free):
    manifest = opforge.Manifest()
    theirs = copy.copy(definition_of(manifest.get(name)))
    with nullcontext() if is_free else pytest.raises(ValueError, match="already taken"):
        manifest.register(Family("theirs", (), lambda: [theirs]))
    assert (manifest.get(name).kind == "theirs") == is_free


def test_importing_touches_nothing(python, tmp_path):
    code = "import opforge, sys; opforge.find(); assert not {'torch', 'cuda.core', 'cuda.bindings'} & set(sys.modules)"
    python("-c", code, OPFORGE_CACHE_DIR=str(tmp_path / "cache"))
    assert list(tmp_path.iterdir()) == []


def test_with_no_gpu_there_is_one_warning(python):
    code = "import opforge, numpy; [print(opforge.split_k_reduce(numpy.ones((2, n)))[0]) for n in (2, 4)]"
    done = python("-W", "always", "-c", code, OPFORGE_DEVICE="", CUDA_VISIBLE_DEVICES="")
    assert done.stdout.split() == ["2.0", "2.0"]
    assert done.stderr.count("UserWarning") == 1 and "emulator" in done.stderr
