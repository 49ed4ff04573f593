"""A model as blocks, levels and roles. Nothing here knows a learning rate.

docs/groupings.md defines stem, block, trunk, head and level, with a picture. The code also speaks of:

    part    a module that has parameters, at one place in the model (`tree`)
    layer   a part that is one operation, such as a Linear or a norm
    matrix  a layer that is a linear map, a convolution or an embedding
    run     blocks that follow each other (`blocks`)
    stage   a module with blocks inside, such as a ResNet's `layer2`
    flow    the order in which a forward pass meets the parameters (`flow`)
    depth   how many levels a parameter lies below the head

Numbering takes three steps: find the runs (`blocks`), tell trunks from heads (`trunks_by_*`), and give a level to
what is no block (`placing_by_*`). The `by_flow` modules need a forward pass, and the `by_name` modules don't.
"""
