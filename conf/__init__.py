"""The config groups, installed as `hydra_optim.conf`. Their YAML files need their schemas stored."""

from hydra_optim.registration import store_schema, store_schemas
from hydra_optim.train import options

store_schemas()
store_schema("train", options.Train)
store_schema("explain", options.Explain)
