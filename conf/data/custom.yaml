# Your own datasets: data._target_=my_package.make_splits +data.size=100. Added keys go to that function.
_target_: ???
image_size: null
num_classes: null
workers: 4
