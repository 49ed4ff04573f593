"""The optimizers, and the step that adds clipping, penalties, master weights and the weight average.

Read `optimizer.py` first, and then `step.py`. These words recur:

- The *algorithm* is the torch optimizer inside ours. SGD, Adam and LAMB are *built in*: a back end does their
  arithmetic. Any other algorithm runs its own `step`.
- A *master* is the fp32 copy of a half-precision parameter, which the algorithm updates in the parameter's place.
- A *back end* is one implementation of the arithmetic. It works from the *table*, which has an entry a parameter.
"""
