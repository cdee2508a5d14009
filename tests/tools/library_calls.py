"""Run one named call of flash-attention or quack, for `make corpus` to audit.

The checkouts are in $FLASH_ATTENTION and $QUACK. The sizes are not multiples of the tile sizes, so
that boundary blocks are exercised.
"""

import importlib
import os
import sys
import types


def _make_tensor(*shape, dtype="bfloat16", grad=False):
    import torch

    return torch.randn(*shape, device="cuda", dtype=getattr(torch, dtype), requires_grad=grad)


def _import_function(module_name, name):
    return getattr(importlib.import_module(module_name), name)


def _run_attention(*, backward=False, causal=False):
    q, k, v = (
        _make_tensor(1, sequence_length, 2, 64, grad=backward)
        for sequence_length in (200, 328, 328)
    )
    output, *_ = _import_function("flash_attn.cute.interface", "flash_attn_func")(
        q, k, v, causal=causal
    )
    if backward:
        output.backward(_make_tensor(*output.shape))


def _run_varlen_attention():
    import torch

    cumulative_lengths = torch.tensor([0, 70, 200], device="cuda", dtype=torch.int32)
    function = _import_function("flash_attn.cute.interface", "flash_attn_varlen_func")
    sizes = {
        "cu_seqlens_q": cumulative_lengths,
        "cu_seqlens_k": cumulative_lengths,
        "max_seqlen_q": 130,
        "max_seqlen_k": 130,
    }
    function(*(_make_tensor(200, 2, 64) for _ in "qkv"), **sizes)


def _run_forward_backward(module_name, name, *extra_arguments):
    output = _import_function(f"quack.{module_name}", name)(
        _make_tensor(37, 1000, grad=True), *extra_arguments
    )
    output.backward(_make_tensor(*output.shape, dtype=str(output.dtype).removeprefix("torch.")))


def _run_cross_entropy():
    import torch

    targets = torch.arange(37, device="cuda")
    _import_function("quack.cross_entropy", "cross_entropy_fwd")(_make_tensor(37, 1000), targets)


CALLS = {
    "attention-forward": _run_attention,
    "attention-causal": lambda: _run_attention(causal=True),
    "attention-sequences": _run_varlen_attention,
    "attention-backward": lambda: _run_attention(backward=True),
    "quack-rmsnorm": lambda: _run_forward_backward(
        "rmsnorm", "rmsnorm", _make_tensor(1000, dtype="float32", grad=True)
    ),
    "quack-softmax": lambda: _run_forward_backward("softmax", "softmax"),
    "quack-cross-entropy": _run_cross_entropy,
    "quack-topk": lambda: _import_function("quack.topk", "topk")(_make_tensor(37, 1024), 16),
    "quack-gemm": lambda: _import_function("quack.gemm_interface", "gemm")(
        _make_tensor(200, 136), _make_tensor(136, 264), tuned=False
    ),
}

if __name__ == "__main__":
    sys.path.insert(0, os.environ["QUACK"])
    # Bypass flash_attn's `__init__`, which loads the compiled extension of its C++ kernels.
    sys.modules["flash_attn"] = package = types.ModuleType("flash_attn")
    package.__path__ = [os.path.join(os.environ["FLASH_ATTENTION"], "flash_attn")]
    CALLS[sys.argv[1]]()
