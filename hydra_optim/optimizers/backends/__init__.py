"""Three siblings behind the interface in `base.py`: for the CPU, with torch's multi-tensor kernels, and in Triton."""
