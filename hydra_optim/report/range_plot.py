"""Its only name has moved to `tuning_plots`."""

from hydra_optim.report.tuning_plots import draw_range_test as draw_range_test
