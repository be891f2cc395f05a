"""Command lines, test lists and scripts that were written for cutlass_profiler."""

import csv
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import F32, PLAIN, PLAIN_NAMES

SIZES = "8,56,120,136,256,264,512,520,1024,1032,4096,8192,16384"
SIMT = "--kernels=cutlass_simt_sgemm_128x128_nn"
FIXED_SHAPE = "--kernels=*gemm* --enable-best-kernel-for-fixed-shape"
needs_cutlass = pytest.mark.skipif(not find_spec("cutlass_library"), reason="needs nvidia-cutlass")

# From its manual, its README and its usage text, with the reductions that each stands for.
DOCUMENTED = [
    ("--operation=Gemm --m=1024 --n=1024 --k=128", PLAIN_NAMES),
    ("--operation=Gemm --m=1024:4096:256 --n=1024:4096:256 --k=128:8192:128 --beta=0,1,2.5", PLAIN_NAMES),
    ("--operation=Gemm --accumulator-type=f16,f32", [name for name in PLAIN_NAMES if re.search("_f(16|32)_", name)]),
    ("--operation=Gemm --A=f16:column --B=*:row", PLAIN_NAMES),
    ("--operation=Gemm --split_k_mode=parallel --split_k_slices=2 --m=1024 --n=1024 --k=128", PLAIN_NAMES),
    ("--operation=Gemm --dist=uniform,min:0,max:3", PLAIN_NAMES),
    ("--operation=Gemm --dist=gaussian,mean:0,stddev:3", PLAIN_NAMES),
    ("--operation=Gemm --dist=sequential,start:0,delta:1", PLAIN_NAMES),
    ("--operation=Gemm --m=2048 --n=2048 --k=2048 --raster_order=M --swizzle_size=2", PLAIN_NAMES),
    ("--operation=Gemm --cta_m=256 --cta_n=128 --cta_k=32 --save-workspace=incorrect", PLAIN_NAMES),
    pytest.param(
        f"--operation=Gemm --m={SIZES} --n={SIZES} --k=8,16,32,64,128,256,288,384,504,512,520 --beta=0,1,2 "
        "--profiling-iterations=1 --providers=cutlass --output=functional-test.csv",
        PLAIN_NAMES,
        marks=needs_cutlass,
    ),
    ("--device=0 --allocations=C:1,D:2 --operation=Gemm --m=1024 --n=1024 --k=128", PLAIN_NAMES),
    ("--kernels=*gemm* --enable-kernel-performance-search --sort-results-flops-per-sec", PLAIN_NAMES),
    (f"{FIXED_SHAPE} --m=6144 --n=6144 --k=6144 --sort-results-flops-per-sec", PLAIN_NAMES),
    (f"{FIXED_SHAPE} --m=1024,2048 --n=1024,2048 --k=1024,2048 --sort-results-flops-per-sec", PLAIN_NAMES),
    ("--kernels=sgemm --m=3456 --n=4096 --k=4096", [F32]),
    ("--kernels=cutlass_tensorop_s*gemm_f16_*_nt_align8 --m=3456 --n=4096 --k=4096", [F32]),
    ("--operation=Gemm --op_class=tensorop --m=3456 --n=4096 --k=8192", PLAIN_NAMES),
    (f"{SIMT} --m=4352 --n=4096 --k=8:4096:8", [F32]),
    (f"{SIMT} --m=3456 --n=4096 --k=8:4096:8 --output=report.csv", [F32]),
    (f"{SIMT} --m=3456 --n=4096 --k=8:4096:8 --output=report.csv --tags=cutlass:2.2,date:2020-06-08", [F32]),
    (
        "--operation=blockwiseGemm --enable-best-kernel-for-fixed-shape --m=8192 --n=8192 --k=8192 "
        "--scale_vec_size_m=1 --scale_vec_size_n=128 --scale_vec_size_k=128 --verification-enabled=false",
        PLAIN_NAMES,
    ),
    ("--operation=SparseGemm --m=1024 --n=1024 --k=128", PLAIN_NAMES),
    ("--operation=GroupedGemm --m=16 --n=32 --k=64 --num_groups=8", PLAIN_NAMES),
    ("--operation=rank_2k --blas_mode=hermitian --n=1024 --k=128", PLAIN_NAMES),
    ("--function=Symm --side_mode=left --D=bf16:column --accum=f32", [n for n in PLAIN_NAMES if n.endswith("bf16")]),
]
SMALL = f"profile --kernels={F32} --configs=registers_t256_v4_r1_d4 --m=2 --n=8 --profiling-duration=1"


@pytest.mark.parametrize(("flags", "operations"), DOCUMENTED)
def test_a_documented_command_line_selects_its_reductions(cli, flags, operations):
    assert cli(f"profile {flags} --mode=enumerate").stdout.split() == operations


def test_a_command_line_that_names_no_kind_takes_every_family(cli):
    assert set(PLAIN_NAMES) < set(cli("profile --op_class=tensorop --m=3456 --k=8192 --mode=enumerate").stdout.split())


def test_help_and_version(cli):
    assert "--batch_count" in cli("profile --operation=Gemm --help").stdout
    assert cli("profile --version").stdout == cli("--version").stdout


@needs_cutlass
def test_every_flag_in_its_source_is_known(cli):
    sources = Path(find_spec("cutlass_library").origin).parent / "source" / "tools" / "profiler" / "src"
    options = (sources / "options.cu").read_text()
    flags = set(re.findall(r'(?:get_cmd_line_\w+|check_cmd_line_flag)\("([^"]+)"', options))
    flags |= set(re.findall(r'<< "  --([\w-]+)', options))
    for path in sources.glob("*operation_profiler.cu"):
        if not path.name.startswith("conv"):
            for names in re.findall(r'ArgumentTypeID::k\w+,\s*\{("[^}]+)\}', path.read_text()):
                flags |= set(re.findall(r'"([^"]+)"', names))
    assert len(flags) > 120
    # --help is read before any value is, so only an unknown flag can fail.
    cli(f"profile --help {' '.join(f'--{flag}=1' for flag in flags - {'help', 'version'})}")


@pytest.mark.parametrize(
    "flag",
    [
        *("--k=128", "--k 128", "--split-k-mode=serial", "--verification-providers=cublas", "--initialization false"),
        *("--error-on-no-match", "--providers=opforge,cublas", "--dist=gaussian,pnzA:0.5"),
    ],
)
def test_an_idle_flag_gets_one_line_and_changes_nothing(cli, flag):
    result = cli(f"profile {flag} {SMALL.removeprefix('profile')} --mode=dry_run")
    (notice,) = result.stderr.splitlines()
    assert notice.startswith(f"Note: {re.split('[= ]', flag)[0]}")
    assert result.stdout == cli(f"{SMALL} --mode=dry_run").stdout


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--split-k-slices=3 --problem-size::m=5 --epilogue::beta 2", "--partitions=3 --m=5 --beta=2"),
        ("--use_pdl=0", "--pdl=false"),
        ("--use-pdl", "--pdl=true"),
        ("--use_cuda_graphs --operation_names=tion_s32", "--kernels=tion_s32"),
    ],
)
def test_other_spellings(cli, theirs, ours):
    assert cli(f"{SMALL} {theirs} --mode=dry_run").output == cli(f"{SMALL} {ours} --mode=dry_run").output


def test_a_familys_own_flag_keeps_its_sense(python, tmp_path):
    plugin = (Path(__file__).parent / "plugins" / "faulty.py").read_text().replace('Flag("count"', 'Flag("k"')
    (tmp_path / "mine.py").write_text(plugin.replace("example(self, count)", "example(self, k, count=1)"))
    flags = "--plugin=mine.py --kernels=faulty --configs=first --k=7 --mode=dry_run"
    done = python("-m", "opforge", "profile", *flags.split())
    assert "faulty_copy k=7" in done.stdout and not done.stderr


def test_a_gemms_list_gives_its_reductions(cli):
    kernels = {
        "cutlass3x_sm90_tensorop_gemm_f16_f16_f32_void_bf16_128x128x64_2x1x1_0_ntn_align8": "f32_f32_bf16",
        "cutlass3x_sm90_tensorop_s64x128x32gemm_e4m3_e4m3_f32_f16_e4m3_128x128x128_1x1x1_0_tnn_align16": "f32_f32_e4m3",
        "cutlass_tensorop_f16_s16816gemm_f16_256x128_32x3_nn_align8": "f32_f32_f16",
        "cutlass_tensorop_s1688tf32gemm_256x128_16x3_nn_align4": "f32_f32_f32",
        "cutlass_tensorop_h16816gemm_256x128_32x3_nn_align8": "f16_f16_f16",
        "cutlass_tensorop_gz884gemm_64x64_8x3_nn_align1": "cf64_cf64_cf64",
        "cutlass_simt_igemm_s8_128x128_32x2_nn_align1": "s32_s32_s32",
    }
    rows = "".join(f"{kernel},4,8,4096,3,2,f16:row\n" for kernel in kernels)
    Path("list.csv").write_text("kernel_name,m,n,k,split-k-slices,cluster_m,A\n" + rows)
    result = cli("profile --testlist-file=list.csv --mode=dry_run --configs=default")
    planned = [line.split()[:4] for line in result.stdout.splitlines()]
    assert planned == [[PLAIN + types, "m=4", "n=8", "partitions=3"] for types in kernels.values()]
    assert "the column k is ignored" in result.stderr and "reductions, in 7 of 7 rows" in result.stderr

    narrow = "cutlass3x_sm100_tensorop_gemm_f16_f16_f32_void_e2m1"
    Path("list.csv").write_text(f"kernel_name,m\n{narrow},4\n")
    assert "no reduction has its types" in cli("profile --testlist-file=list.csv", 2).stderr
    assert "no reduction has its types" in cli(f"profile --kernels={narrow}", 1).stderr


def csv_results(stdout):
    return list(csv.DictReader(stdout.partition("CSV Results:\n\n")[2].splitlines()))


def test_piped_output_ends_with_csv_results(cli):
    stdout = cli(f"{SMALL} --n=8,7 --tags=rev:a --print-kernel-before-running").stdout
    (row,) = csv_results(stdout)
    assert list(row)[:7] == ["rev", "Problem", "Provider", "OperationKind", "Operation", "Disposition", "Status"]
    assert list(row)[-6:] == ["Bytes", "Flops", "Flops/Byte", "Runtime", "GB/s", "GFLOPs"]
    gflops = float(stdout.splitlines()[-1].split(",")[-1])
    assert gflops == pytest.approx(int(row["Flops"]) / float(row["Runtime"]) / 1e6, rel=1e-4)
    assert stdout.startswith(f"Running {F32} m=2 n=8") and stdout.count("Running") == 2
    assert "CSV Results" not in cli(f"{SMALL} --output=run").stdout


def test_sorted_results(cli):
    sweep = f"{SMALL} --n=8,7,512 --partitions=9,1 --output=run"
    rates = [float(row["GFLOPs"]) for row in csv_results(cli(f"{sweep} --sort-results-flops-per-sec").stdout)]
    assert len(rates) == 4 and rates == sorted(rates, reverse=True)
    rows = csv_results(cli(f"{sweep} --sort-results-flops-per-byte --report-not-run").stdout)
    assert [row["partitions"] for row in rows] == ["9"] * 3 + ["1"] * 3
