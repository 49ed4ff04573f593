"""The app whose search is stored here. Commit 39c92b5 ran this command, on Hydra's Optuna plugin:

python app.py -m hydra/sweeper=search hydra.sweeper.n_trials=2 hydra.sweep.dir=sweep
"""

import hydra_optim


@hydra_optim.main("conf", "config", metric="loss", mode="min")
def main(cfg):
    return cfg.optimizer.lr


if __name__ == "__main__":
    main()
