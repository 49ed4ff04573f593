# Your own model: model._target_=my_package.Net +model.width=64. Added keys go to its constructor.
_target_: ???
checkpoint: null
