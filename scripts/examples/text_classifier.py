"""Fine-tunes a pretrained text encoder to tell which of Python's packages a docstring is from. Needs transformers."""

import ast
import sysconfig
from pathlib import Path

import torch
from omegaconf import DictConfig
from torch.utils.data import DataLoader, TensorDataset, random_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import hydra_optim


def docstrings(package: str) -> list[str]:
    found = set()
    for path in Path(sysconfig.get_path("stdlib"), package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                found.add(text)
    return sorted(found)


@hydra_optim.main("conf", "text_classifier", metric="val_accuracy", mode="max", seed="seed")
def main(cfg: DictConfig, run: "hydra_optim.Run") -> None:
    texts, labels = [], []
    for label, package in enumerate(cfg.packages):
        for text in docstrings(package)[: cfg.per_class]:
            texts.append(text)
            labels.append(label)
    tokenizer = AutoTokenizer.from_pretrained(cfg.encoder)
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=24, return_tensors="pt").to(run.device)
    data = TensorDataset(tokens.input_ids, tokens.attention_mask, torch.tensor(labels, device=run.device))
    train, val = random_split(data, [0.75, 0.25], torch.Generator().manual_seed(0))
    loader = DataLoader(train, cfg.batch_size, shuffle=True)
    val_ids, val_mask, val_labels = data[val.indices]

    model = AutoModelForSequenceClassification.from_pretrained(cfg.encoder, num_labels=len(cfg.packages))
    optimizer, scheduler = run.build(
        model.to(run.device),
        total_steps=cfg.epochs * len(loader),
        steps_per_epoch=len(loader),
        example_inputs=val_ids[:2],
    )
    for _ in run.epochs(cfg.epochs):
        model.train()
        for ids, mask, targets in run.batches(loader):
            model(ids, attention_mask=mask, labels=targets).loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        with torch.no_grad():
            output = model.eval()(val_ids, attention_mask=val_mask, labels=val_labels)
        run.log(val_loss=output.loss, val_accuracy=(output.logits.argmax(1) == val_labels).float().mean())


if __name__ == "__main__":
    main()
