"""The arithmetic of a step, three times over: for the CPU, with torch's multi-tensor kernels, and in Triton."""
