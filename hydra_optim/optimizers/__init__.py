"""The optimizers, and the step that adds clipping, penalties, master weights and the weight average.

Read `optimizer.py` first, and then `step.py`. These words recur:

- An *algorithm* is a rule for the update, in one file of `algorithms/`. A *built-in* one gives its arithmetic to the
  back ends. Anyone else's optimizer is *wrapped*, and runs its own `step`.
- A *master* is the fp32 copy of a half-precision parameter, which the algorithm updates in the parameter's place.
- *Small state* has its moments in 16 or 8 bits. It is a format that algorithms share: see `state_format.py`.
- A *back end* measures, clips and updates on one kind of device. It works from the *table*, which has an entry a
  parameter, and knows no algorithm by name.
"""
