"""Run by test_triton.py, without the interpreter: compiles every kernel variant for GPUs that aren't there.

It prints one line of JSON for each variant. With `--sample`, it compiles only Adam's update of bf16 weights.
"""

import itertools
import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hydra_optim.optimizers import triton_kernels as kernels
from hydra_optim.optimizers.algorithms import adam, lamb, lion, sgd
from hydra_optim.optimizers.backends.triton import WARPS, dtype_constants, passes_of
from hydra_optim.optimizers.state_format import StateFormat

TYPES = {
    "*i64": "table gradients",
    "*i32": "owners",
    "*fp64": "partial_sums sums norm_out",
    "*fp32": "early_divisor clip_factors settings divisor skip corrections average_share divisor_out skip_out",
    "i32": "first_chunk in_fp32 chunk_count row_count multiplier offset",
    "fp32": "max_value l1 l2 order clip_limit own_limit",
}
TYPE_OF = {name: kind for kind, names in TYPES.items() for name in names.split()}
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
DTYPES = [(FP32, FP32), (BF16, FP32), (FP16, FP32), (BF16, BF16), (FP16, FP16)]  # the parameter's and the weight's
SIX_BYTES = BF16, BF16, StateFormat(8, stochastic_rounding=True)

ALGORITHMS = sgd.SGD, adam.Adam, lamb.Lamb, lion.Lion


def updates(algorithms, dtype, weight_dtype, state_format):
    for algorithm in algorithms:
        for constants in passes_of(algorithm.kernel, state_format):
            yield kernels.update, {**constants, **dtype_constants(dtype, weight_dtype, state_format)}


def variants(is_sample):
    yield adam.count_steps, {}
    if is_sample:
        yield from updates([adam.Adam], BF16, FP32, StateFormat())
        return
    for kernel, maximum in itertools.product((kernels.sum_chunks, kernels.decide), (False, True)):
        yield kernel, {"MAXIMUM": maximum}
    for dtypes in DTYPES:
        constants = dtype_constants(*dtypes, StateFormat())
        for is_l2 in (True, False):
            yield (
                kernels.measure,
                {"IS_L2": is_l2, **{key: constants[key] for key in ("DTYPE", "WEIGHT_DTYPE")}},
            )
        yield from updates(ALGORITHMS, *dtypes, StateFormat())
    yield from updates([sgd.SGD, adam.Adam, lamb.Lamb], *SIX_BYTES)
    yield from updates([adam.Adam], FP16, FP32, StateFormat(8))
    yield from updates([adam.Adam], FP32, FP32, StateFormat(16))
    yield from updates([lion.Lion], BF16, BF16, StateFormat(32, stochastic_rounding=True))


if __name__ == "__main__":
    capabilities = [int(argument) for argument in sys.argv[1:] if argument != "--sample"]
    for capability, (kernel, constants) in itertools.product(capabilities, variants("--sample" in sys.argv)):
        signature = {name: "constexpr" if name in constants else TYPE_OF[name] for name in kernel.arg_names}
        source = ASTSource(kernel, signature, constants)
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": WARPS})
        ptx = compiled.asm["ptx"]
        found = {
            "kernel": kernel.__name__,
            "capability": capability,
            "constants": str(constants),
            "writes": kernel is kernels.update and not (constants["MEASURES"] and constants["SMALL_DTYPE"]),
            "vector_loads": ptx.count("ld.global.v"),
            "vector_stores": ptx.count("st.global.v"),
            # Those of a column are of the blocks' scales, which are few.
            "layout_changes": len(re.findall(r"convert_layout \S+ : tensor<(?!\d+x1x)", compiled.asm["ttgir"])),
        }
        print(json.dumps(found), flush=True)
