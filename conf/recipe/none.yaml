# @package _global_
# No preset: each group keeps its own choice.
