"""A model as blocks, levels and roles. Nothing here knows a learning rate.

docs/groupings.md defines stem, block, trunk, head and level, with a picture. The code also speaks of:

    part    a module that has parameters, at one place in the model (`tree`)
    layer   a part that is one operation, such as a Linear or a norm
    matrix  a layer that is a linear map, a convolution or an embedding
    run     blocks that follow each other (`blocks`)
    stage   a module with blocks inside, such as a ResNet's `layer2`
    flow    the order in which a forward pass meets the parameters (`flow`)
    depth   how many levels a parameter lies below the head

A model passes through these files in one direction. `view` reads it once: `tree`, then `tracer` if there is an
example, then `roles`. `levels` numbers a view in three steps: find the runs (`blocks`), tell trunks from heads
(`trunks`, or `traced_trunks` with a flow), and give a level to what is no block (`placement`). A network
without blocks goes to `layer_levels`. If there was no example, `first_pass` records the flow later.
"""
