"""Run by test_triton.py, without the interpreter: compiles every kernel variant for GPUs that aren't there.

It prints one line of JSON for each variant. With `--sample`, it compiles only one algorithm's update of bf16 weights.
"""

import itertools
import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hydra_optim.optimizers import triton_kernels as kernels
from hydra_optim.optimizers.algorithms import adam, lamb, lion, sgd
from hydra_optim.optimizers.backends.triton import WARPS, passes_of

TYPES = {
    "*i64": "table gradients",
    "*i32": "owners",
    "*fp64": "partial_sums sums norm_out",
    "*fp32": "early_divisor clip_factors settings divisor skip corrections average_share divisor_out skip_out",
    "i32": "first_chunk in_fp32 chunk_count row_count",
    "fp32": "max_value l1 l2 order clip_limit own_limit",
}
TYPE_OF = {name: kind for kind, names in TYPES.items() for name in names.split()}
HALVES = tl.bfloat16, tl.float16
DTYPES = [(tl.float32, tl.float32), *((half, tl.float32) for half in HALVES), *((half, half) for half in HALVES)]


ALGORITHMS = sgd.SGD, adam.Adam, lamb.Lamb, lion.Lion


def updates(algorithms, dtype, state_dtype):
    for algorithm in algorithms:
        for constants in passes_of(algorithm.kernel):
            yield kernels.update, {**constants, "DTYPE": dtype, "STATE_DTYPE": state_dtype}


def variants(is_sample):
    yield adam.count_steps, {}
    if is_sample:
        yield from updates([adam.Adam], tl.bfloat16, tl.float32)
        return
    for kernel, maximum in itertools.product((kernels.sum_chunks, kernels.decide), (False, True)):
        yield kernel, {"MAXIMUM": maximum}
    for dtype, state_dtype in DTYPES:
        for is_l2 in (True, False):
            yield kernels.measure, {"IS_L2": is_l2, "DTYPE": dtype, "STATE_DTYPE": state_dtype}
        yield from updates(ALGORITHMS, dtype, state_dtype)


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
            "vector_loads": ptx.count("ld.global.v"),
            "vector_stores": ptx.count("st.global.v"),
            "layout_changes": compiled.asm["ttgir"].count("convert_layout"),
        }
        print(json.dumps(found), flush=True)
