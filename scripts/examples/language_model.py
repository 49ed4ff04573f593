"""A small language model of the text in Python's own help. Its loop counts steps."""

from pydoc_data.topics import topics

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

import hydra_optim


class LanguageModel(nn.Module):
    def __init__(self, width: int, depth: int, context: int):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(depth)]
        self.blocks, self.head = nn.ModuleList(layers), nn.Linear(width, 256)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte of `text` from those before it."""
        x = self.tokens(text[:, :-1]) + self.positions.weight
        for block in self.blocks:
            x = block(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device), is_causal=True)
        return nn.functional.cross_entropy(self.head(x).transpose(1, 2), text[:, 1:])


@hydra_optim.main("conf", "language_model", metric="val_loss", mode="min", seed="seed")
def main(cfg: DictConfig, run: "hydra_optim.Run") -> None:
    text = torch.tensor(list("".join(topics.values()).encode()), device=run.device)
    windows = text.unfold(0, cfg.context + 1, cfg.context)
    train, val = windows[256:], windows[:256]
    model = LanguageModel(cfg.width, cfg.depth, cfg.context).to(run.device)
    optimizer, scheduler = run.build(model, total_steps=cfg.steps, example_inputs=val[:2])
    for step in run.steps(cfg.steps, save_every=cfg.eval_every):
        model.train()(train[torch.randint(len(train), (cfg.batch_size,))]).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if (step + 1) % cfg.eval_every == 0 or step + 1 == cfg.steps:
            with torch.no_grad():
                run.log(val_loss=model.eval()(val))


if __name__ == "__main__":
    main()
