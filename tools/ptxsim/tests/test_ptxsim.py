"""Known-good kernels must match float64, planted faults must be caught, and counts must match hand arithmetic."""

import ctypes
import enum
import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import gluon_kernels
import ptxsim
import pytest
import torch
import triton
import triton.language as tl
import triton_kernels as kernels
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

BF16, F16, F32, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
SCHEDULES = [{}, {"early": True}, {"seed": 1}, {"seed": 2, "early": True}]


@pytest.fixture(autouse=True)
def _setup():
    torch.manual_seed(0)
    triton.set_allocator(lambda size, align, stream: torch.empty(size, dtype=torch.int8))


def randn(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def close(actual, expected, tolerance=1e-4):
    return torch.allclose(actual.double(), expected, atol=tolerance, rtol=tolerance)


def check_matmul(arch, dtype, tile, transposed=(False, True), **options):
    """Small integers multiply and add exactly in every type, so the result must be exact."""
    m, n, k = 2 * tile[0], tile[1], 4 * tile[2]
    a, b = (torch.randint(-7, 8, shape).to(dtype) for shape in ((m, k), (k, n)))
    a, b = (x.T.contiguous().T if flip else x for x, flip in zip((a, b), transposed, strict=False))
    c = torch.empty(m, n, dtype={torch.int8: torch.int32, torch.float64: dtype}.get(dtype, F32))
    with ptxsim.device(arch) as sim:
        kernels.matmul[2, 1](a, b, c, k, *a.stride(), *b.stride(), n, *tile, **options)
    assert torch.equal(c.double(), a.double() @ b.double())
    assert sim.launches[0].flops.total() == 2 * m * n * k
    return sim.launches[0]


@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize(
    ("arch", "tile"),
    [("sm_90", (64, 16, 16)), ("sm_90", (64, 32, 32)), ("sm_90", (128, 128, 64)), ("sm_80", (64, 32, 32))],
    ids=str,
)
def test_matmul_layouts(arch, tile, transposed):
    check_matmul(arch, BF16, tile, transposed, num_warps=tile[0] // 16)


@pytest.mark.parametrize(
    ("arch", "dtype", "kind"),
    [
        *(("sm_90", t, f"wgmma.{name}") for t, name in {F16: "f16", F32: "tf32", E4M3: "e4m3", E5M2: "e5m2"}.items()),
        ("sm_90", torch.int8, "wgmma.s8"),
        ("sm_90", torch.float64, "mma.sync.f64"),
        ("sm_80", F32, "mma.sync.tf32"),
        ("sm_86", F16, "mma.sync.f16"),
        ("sm_89", E4M3, "mma.sync.e4m3"),
        ("sm_120", BF16, "mma.sync.bf16"),
        ("sm_120", E4M3, "mma.sync.e4m3"),
    ],
    ids=str,
)
def test_matmul_types(arch, dtype, kind):
    assert list(check_matmul(arch, dtype, (64, 64, 32)).flops) == [kind]


def test_wgmma_that_ptxas_serialises():
    """With max_num_imprecise_acc, Triton reads accumulators in flight and leaves the wait to ptxas."""
    launch = check_matmul("sm_90", E4M3, (64, 64, 64), IMPRECISE=32)
    assert launch.wgmma_serialised
    assert not check_matmul("sm_90", BF16, (64, 64, 64)).wgmma_serialised


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize(("arch", "dtype"), [("sm_90", BF16), ("sm_80", F16), ("sm_120", BF16)], ids=str)
def test_attention(arch, dtype, schedule):
    heads, length, dim = 2, 200, 64
    q, k, v, d_out = (randn(heads, length, dim, dtype=dtype) for _ in range(4))
    out, lse = torch.empty_like(q), torch.empty(heads, length)
    grads = [torch.zeros(heads, length, dim) for _ in range(3)]
    with ptxsim.device(arch, **schedule):
        kernels.attention_forward[4, heads](q, k, v, out, lse, length, dim**-0.5, dim, 64, 64)
        delta = (out.float() * d_out.float()).sum(-1)
        kernels.attention_backward[4, heads](q, k, v, d_out, lse, delta, *grads, length, dim**-0.5, dim, 64)
    inputs = [x.double().requires_grad_() for x in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    for actual, wanted in zip(
        [out, *grads], [expected, *torch.autograd.grad(expected, inputs, d_out.double())], strict=False
    ):
        assert close(actual, wanted, 2 * torch.finfo(dtype).eps)


def test_attention_with_fp8_keys_and_values():
    q, k, v = randn(1, 150, 64), randn(1, 150, 64, dtype=E4M3), randn(1, 150, 64, dtype=E4M3)
    out = torch.empty_like(q)
    with ptxsim.device("sm_90"):
        kernels.attention_forward[3, 1](q, k, v, out, torch.empty(150), 150, 0.125, 64, 64, 64)
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    assert close(out, expected, 1e-2)


@pytest.mark.parametrize(
    ("arch", "depth", "add"), [("sm_90", 64, 0), ("sm_90", 32, 1), ("sm_90", 16, 0), ("sm_80", 32, 0)]
)
@pytest.mark.parametrize("on_device", [False, True])
def test_tensor_descriptors(arch, depth, add, on_device):
    a, b, c = randn(100, 200), randn(72, 200), torch.ones(100, 72)
    with ptxsim.device(arch):
        if on_device:
            kernels.matmul_device_descriptors[2, 2](a, b, c, 100, 72, 200, depth, add)
        else:
            blocks = (a, [64, depth]), (b, [64, depth]), (c, [64, 64])
            kernels.matmul_descriptors[2, 2](*(TensorDescriptor.from_tensor(*block) for block in blocks), 200, add)
    assert close(c, a.double() @ b.double().T + add)


def test_tma_stores_whole_16_byte_chunks():
    a, b, padded = randn(64, 64), randn(64, 64), torch.zeros(64, 64)
    descriptors = [TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, b, padded[:, :9])]
    with ptxsim.device("sm_90"):
        kernels.matmul_descriptors[1, 1](*descriptors, 64, 0)
    assert padded[:, :12].all()
    assert not padded[:, 12:].any()


def gluon_matmul_is_right(swizzle=128, first_phase=1, in_flight=1, **options):
    a, b, c = randn(100, 328), randn(328, 64), torch.empty(100, 64)
    descriptors = [
        GluonDescriptor.from_tensor(x, [64, 64], gl.NVMMASharedLayout(swizzle, 8 * x.element_size(), rank=2))
        for x in (a, b, c)
    ]
    with ptxsim.device("sm_90", **options):
        gluon_kernels.specialised_matmul[(2,)](*descriptors, 6, first_phase, in_flight, maxnreg=128)
    return close(c, a.double() @ b.double())


@pytest.mark.parametrize(("swizzle", "schedule"), [(32, {}), (64, {}), *((128, s) for s in SCHEDULES)], ids=str)
def test_gluon_warp_specialisation(swizzle, schedule):
    assert gluon_matmul_is_right(swizzle, **schedule)


def test_gluon_faults():
    with pytest.raises(ptxsim.Deadlock, match=r"(?s)try_wait.*gluon_kernels.py:\d+.*mbarrier 0x"):
        gluon_matmul_is_right(first_phase=0)
    with pytest.raises(ptxsim.Hazard, match="wgmma"):
        gluon_matmul_is_right(in_flight=2)
    assert not gluon_matmul_is_right(in_flight=2, hazards=False)


@triton.jit
def _transcendental(x, y):
    return tl.exp(x) + tl.log(tl.abs(y)) + libdevice.tanh(x) + tl.sin(1e6 * y) + tl.cos(x) + tl.div_rn(x, y) + tl.erf(y)


@triton.jit
def _first(x, y):
    return x


@triton.jit
def _product(x, y):
    return x * y


@triton.jit
def _integer(x, y):
    return x // y + (x % y ^ x >> 3) + tl.minimum(x, y)


def elementwise(function, x, y, dtype):
    out = torch.empty(x.shape, dtype=dtype)
    with ptxsim.device("sm_90"):
        kernels.elementwise[(len(x) // 1024,)](x, y, out, function)
    return out


def assert_same(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def test_libdevice():
    x, y = torch.randn(2, 2048)
    a, b = x.double(), y.double()
    expected = a.exp() + b.abs().log() + a.tanh() + (1e6 * y).double().sin() + a.cos() + a / b + b.erf()
    assert close(elementwise(_transcendental, x, y, F32), expected, 2e-6)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_16_bit_value(dtype):
    x = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    y = x[torch.randperm(2**16)]
    assert_same(elementwise(_first, x, y, F32), x)
    assert_same(elementwise(_product, x, y, dtype), (x.double() * y.double()).to(dtype))
    nudged = (x.float().view(torch.int32) + torch.randint(17, (2**16,), dtype=torch.int32) * 2**12).view(F32)
    assert_same(elementwise(_first, nudged, nudged, dtype), nudged.to(dtype))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_fp8_conversions(dtype):
    x = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(F16).float()
    narrow = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    assert_same(elementwise(_first, x, x, dtype), narrow)
    assert_same(elementwise(_first, narrow, x, F16), narrow)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_integer_arithmetic(dtype):
    x = torch.randint(-torch.iinfo(dtype).max, torch.iinfo(dtype).max, (1024,), dtype=dtype)
    y = torch.randint(-99, 99, (1024,), dtype=dtype) | 1
    expected = x.div(y, rounding_mode="trunc") + (x.fmod(y) ^ x >> 3) + x.minimum(y)
    assert torch.equal(elementwise(_integer, x, y, dtype), expected)


def test_philox_known_answer():
    out = torch.empty(256, dtype=torch.int32)
    with ptxsim.device("sm_90"):
        kernels.random_bits[(1,)](out, 0)
    assert out[0] == 0x6627E8D5  # Philox4x32-10 of a zero counter and key.
    assert len(out.unique()) == 256


def test_triton_faults():
    x, y = torch.ones(100), torch.zeros(128)
    with ptxsim.device("sm_90"):
        kernels.copy[(1,)](x, y, 100, 0)
        with pytest.raises(
            ptxsim.OutOfBounds, match=r"(?s)byte 400 of .* X .*copy, CTA \(0, 0, 0\), warp 3.*kernels.py:"
        ):
            kernels.copy[(1,)](x, y, 101, 0)
        with pytest.raises(ptxsim.OutOfBounds, match="byte -4 of"):
            kernels.copy[(1,)](x, y, 100, -1)
        with pytest.raises(ptxsim.DeviceAssert, match="count is too large"):
            kernels.copy[(1,)](y, y, 129, 0, debug=True)
        with pytest.raises(ptxsim.LaunchError, match="65535"):
            kernels.copy[1, 65536](x, y, 100, 0)
        with pytest.raises(ptxsim.Unsupported, match="clusters"):
            kernels.copy[(1,)](x, y, 100, 0, num_ctas=2)


def test_device_limits():
    with ptxsim.device("sm_86", sm_count=3):
        active = triton.runtime.driver.active
        assert active.get_current_target().arch == 86
        assert active.utils.get_device_properties(0)["multiprocessor_count"] == 3
    with pytest.raises(triton.OutOfResources, match="101376"):
        check_matmul("sm_86", F32, (64, 64, 128))


def test_seed_exposes_order_dependence():
    def last_writer(seed):
        out = torch.zeros(1, dtype=torch.int32)
        with ptxsim.device("sm_90", seed=seed):
            kernels.last_writer[(16,)](out)
        return out.item()

    assert last_writer(1) == last_writer(1)
    assert len({last_writer(seed) for seed in range(4)}) > 1


def test_ctas_can_wait_for_each_other():
    turn, out = torch.zeros(2, 1, dtype=torch.int32)
    with ptxsim.device("sm_90", seed=3):
        kernels.append_in_turn[(6,)](turn, out)
    assert out.item() == 12345


def test_triton_counts():
    launch = check_matmul("sm_90", BF16, (64, 64, 64))  # Two CTAs, four steps; A is 128 x 256 and B is 256 x 64.
    assert launch.read_bytes == 2 * 4 * 2 * (64 * 64 * 2)
    assert launch.unique_read_bytes == (128 * 256 + 256 * 64) * 2
    assert launch.written_bytes == launch.unique_written_bytes == 128 * 64 * 4
    assert launch.instructions["tensor"] == 2 * 4 * 4 * 4
    assert launch.wavefronts["wgmma"] == 2 * 4 * 2 * (64 * 64 * 2) // 128
    assert launch.registers > 32
    assert launch.spills == 0
    assert launch.h100_bounds["dram"] == (launch.unique_read_bytes + launch.written_bytes) / 3e12
    assert "not a timing" in str(launch)


class Fault(enum.IntEnum):
    NONE = 0
    NO_COPY_WAIT = 1
    NO_BARRIER = 2
    WRONG_PHASE = 3
    NO_WGMMA_WAIT = 4
    EARLY_RELEASE = 5
    NO_PROXY_FENCE = 6
    NO_STORE_WAIT = 7
    TOO_MANY_REGISTERS = 8


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    """Builds tests/cuda as the README says, and returns a function that calls into it."""
    if not (shutil.which("nvcc") and shutil.which("cmake")):
        pytest.skip("needs nvcc and cmake")
    build = tmp_path_factory.mktemp("cuda")
    command = [sys.executable, "-m", "ptxsim", "link-flags"]
    flags = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True).strip()
    source = Path(__file__).parent / "cuda"
    subprocess.run(["cmake", "-S", source, "-B", build, f"-DCMAKE_MODULE_LINKER_FLAGS={flags}"], check=True)
    subprocess.run(["cmake", "--build", build, "-j2"], check=True)
    library = ctypes.CDLL(str(build / "libkernels.so"))
    library.clear.restype = ctypes.c_char_p

    def call(name, *args):
        return getattr(library, name)(*(ctypes.c_void_p(x.data_ptr()) if torch.is_tensor(x) else x for x in args))

    return call


def cuda_matmul(cuda, name, fault=Fault.NONE, shape=(128, 64, 256), **options):
    m, n, k = shape
    a, b, c = randn(m, k), randn(n, k), torch.zeros(m, n)
    with ptxsim.device("sm_90", **options) as sim:
        cuda(name, a, b, c, m, n, k, fault)
    return close(c, a.double() @ b.double().T), sim.launches[0]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize(("name", "shape"), [("run_mma_sync", (128, 64, 256)), ("run_wgmma", (100, 36, 328))], ids=str)
def test_cuda_matmul(cuda, name, shape, schedule):
    assert cuda_matmul(cuda, name, shape=shape, **schedule)[0]


@pytest.mark.parametrize(
    ("name", "fault", "error", "message", "wrong_without_detector"),
    [
        ("run_mma_sync", Fault.NO_COPY_WAIT, ptxsim.Hazard, "read .* races with the write by a cp.async", True),
        ("run_mma_sync", Fault.NO_BARRIER, ptxsim.Hazard, r"races with .*mma_sync.cu:\d+", True),
        ("run_wgmma", Fault.NO_WGMMA_WAIT, ptxsim.Hazard, "accumulator of a wgmma in flight", True),
        ("run_wgmma", Fault.EARLY_RELEASE, ptxsim.Hazard, "races with the read by a wgmma", True),
        ("run_wgmma", Fault.NO_PROXY_FENCE, ptxsim.Hazard, "fence.proxy.async", False),
        ("run_wgmma", Fault.NO_STORE_WAIT, ptxsim.Hazard, "without waiting for its bulk store", False),
        ("run_wgmma", Fault.WRONG_PHASE, ptxsim.Deadlock, "try_wait", False),
        ("run_wgmma", Fault.TOO_MANY_REGISTERS, ptxsim.Deadlock, "setmaxnreg.inc", False),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_cuda_planted_faults(cuda, name, fault, error, message, wrong_without_detector):
    for schedule in SCHEDULES:
        with pytest.raises(error, match=message if not schedule else None):
            cuda_matmul(cuda, name, fault, **schedule)
    if wrong_without_detector:
        assert not cuda_matmul(cuda, name, fault, hazards=False)[0]


def test_cuda_counts(cuda):
    _, launch = cuda_matmul(cuda, "run_mma_sync")  # Two CTAs of four warps, eight steps.
    assert launch.flops == {"mma.sync.bf16": 2 * 128 * 64 * 256}
    assert launch.instructions["tensor"] == 2 * 4 * 8 * 16
    assert launch.instructions["shared"] == 2 * 4 * 8 * 18
    assert launch.instructions["global"] == 2 * 4 * (8 * 4 + 16)
    assert launch.read_bytes == 2 * 8 * 2 * 64 * 64
    assert launch.shared_bytes == 2 * 2 * 64 * 80
    # With 80-byte rows ldmatrix has no conflicts, but each quarter of a cp.async has a two-way one.
    assert launch.bank_conflicts == 2 * 4 * 8 * 4 * 4
    assert launch.wavefronts["ld/st"] == 2 * 4 * 8 * (2 * (4 + 8 * 2) + 4 * 8)


@pytest.mark.parametrize(("stride", "conflicts"), [(0, 0), (1, 0), (2, 1), (32, 31), (33, 0)])
def test_bank_conflicts(cuda, stride, conflicts):
    with ptxsim.device("sm_90") as sim:
        cuda("run_strided", torch.zeros(4), 0, stride, 1, 32, 65536, 65536)
    assert sim.launches[0].bank_conflicts == conflicts


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"byte_offset": 16}, ptxsim.OutOfBounds, "global write"),
        ({"byte_offset": 2}, ptxsim.Misaligned, "4 bytes"),
        ({"shared": 124}, ptxsim.OutOfBounds, "shared access"),
        ({"grid_y": 65536}, ptxsim.LaunchError, "grid"),
        ({"threads": 1056}, ptxsim.LaunchError, "block"),
        ({"shared": 49156}, ptxsim.LaunchError, "MaxDynamicSharedMemorySize"),
        ({"opt_in": 228 * 1024}, ptxsim.LaunchError, "exceed 232448"),
    ],
    ids=str,
)
def test_cuda_bad_launches(cuda, change, error, message):
    good = {"byte_offset": 0, "stride": 1, "grid_y": 1, "threads": 32, "shared": 128, "opt_in": 49152}
    with pytest.raises(error, match=message), ptxsim.device("sm_90"):
        cuda("run_strided", torch.zeros(4), *(good | change).values())


def test_cuda_other_errors(cuda):
    with pytest.raises(ptxsim.LaunchError, match="multiple of 16"):
        cuda_matmul(cuda, "run_wgmma", shape=(64, 16, 100))
    with pytest.raises(ptxsim.Unsupported, match=r"fns\.b32"), ptxsim.device("sm_90"):
        cuda("run_unsupported", torch.zeros(1))
    with pytest.raises(ptxsim.Deadlock, match="livelock"), ptxsim.device("sm_90", idle_limit=100_000):
        cuda("run_spin", torch.zeros(1))
    with pytest.raises(ptxsim.LaunchError, match="no PTX that sm_80 can run"), ptxsim.device("sm_80"):
        cuda("run_spin", torch.ones(1))


def test_cuda_runtime(cuda):
    x = torch.ones(4)
    assert b"inside ptxsim.device" in cuda("clear", x, 16)
    with ptxsim.device("sm_90", sm_count=5):
        assert cuda("sm_count") == 5
        assert b"outside every tensor" in cuda("clear", x, 17)
        assert cuda("clear", x, 8) == b"no error"
    assert x.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("seed", [None, 1])
def test_cuda_divergence(cuda, seed):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    out = torch.full((64,), -1, dtype=torch.int32)
    with ptxsim.device("sm_90", seed=seed) as sim:
        cuda("run_divergent", out)
    own = [steps(i) if i % 3 else 0 for i in range(64)]
    assert out.tolist() == [own[i] + own[i ^ 1] if i % 32 < 24 else -1 for i in range(64)]
    assert sim.launches[0].instructions["global"] == 2  # Each warp has reconverged by its store.
