import warnings
from pathlib import Path

import pytest
import torch
from triton_offline import pass_in_the_interpreter

from potluck import AdamW4bit, list_devices
from potluck.optim.agreement import checked_step
from potluck.optim.kernels import choice as kernels
from potluck.optim.kernels import gpu, reference
from potluck.optim.noise import salt
from potluck.optim.work import Piece, Rule

TARGETS = {
    "gfx90a": ("hip", "gfx90a", 64),
    "gfx942": ("hip", "gfx942", 64),
    "gfx1100": ("hip", "gfx1100", 32),
    "sm_70": ("cuda", 70, 32),
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
}


@pytest.mark.slow
def test_the_kernel_keeps_every_promise_in_the_interpreter():
    tests = Path(__file__).with_name("test_kernels.py")
    pass_in_the_interpreter(tests, "interpreted")


@pytest.mark.parametrize(
    "target", [pytest.param(t, marks=[pytest.mark.slow] * (t != "sm_90")) for t in TARGETS]
)
@pytest.mark.slow
def test_the_kernel_compiles_for(target, dtype, codes):
    import triton
    from triton.backends.compiler import GPUTarget

    from potluck.optim.kernels.triton_kernel import adamw

    options = gpu.configuration(dtype, codes, nvidia=target.startswith("sm"))
    constants = {name: options.pop(name) for name in adamw.arg_names if name in options}
    signature = {"table": "*i64", "rules_at": "i32", "owners": "*i32"} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(adamw, signature, constants)
    built = triton.compile(source, target=GPUTarget(*TARGETS[target]), options=options).asm
    assert built["hsaco" if target.startswith("gfx") else "cubin"].startswith(b"\x7fELF")


@pytest.mark.gpu
def test_a_step_is_one_launch_a_dtype_and_never_waits():
    dtypes = [torch.float32, torch.bfloat16]
    params = [torch.randn(size, device="cuda").to(dtype) for size in (7, 5000, 70000) for dtype in dtypes]
    for param in params:
        param.grad = torch.randn_like(param)
    groups = [{"params": params[:3], "lr": torch.tensor(1e-3, device="cuda")}, {"params": params[3:]}]
    optimizer = AdamW4bit(groups)
    assert kernels.kernel_name(params[0].device) == "Triton"
    assert checked_step(optimizer).passed
    params[0].grad = None  # A new plan must not wait either.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    assert sum(event.name == "adamw" for event in profile.events()) == len(dtypes)


@pytest.mark.slow
def test_elements_past_two_to_the_31_are_updated(device):
    size, tail = 2**31 + 4229, 8325
    free = torch.cuda.mem_get_info()[0] if device.type == "cuda" else list_devices()[-1].memory_free
    if free < 4 * size:
        pytest.skip("needs 8 GiB of free memory")
    param = torch.zeros(size, dtype=torch.bfloat16, device=device)
    param[-tail:] = torch.randn(tail)
    param.grad = param.detach()  # One buffer serves as both, to halve the memory.
    state = (
        torch.zeros(tail, dtype=torch.uint8, device=device),
        torch.zeros(66, 2, dtype=torch.int32, device=device),
    )
    expected = Piece(param[-tail:].clone(), param[-tail:].clone(), *state, "log", salt(0, size - tail), 0)
    optimizer = AdamW4bit([param], lr=0.1)
    optimizer.step()
    reference.update(expected, Rule.of(optimizer.param_groups[0], 1))
    assert (param[-tail:] == expected.param).float().mean() > 0.999
    assert (optimizer.state[param]["log_codes"][-tail:] == expected.first).float().mean() > 0.999
    assert not param[: 2**20].any()
