"""The menu of options, installed as `hydra_optim.conf`. Its YAML files need their schemas stored."""

from hydra_optim.config.registration import store_schemas

store_schemas()
