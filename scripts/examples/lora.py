"""LoRA on a small chat model under TRL's `SFTTrainer`. Sweep the learning rate and the LoRA+ ratio with:

python scripts/examples/lora.py -m hydra/sweeper=halving optimizer.lr=1e-4,3e-4,1e-3 grouping.rules.b.lr_mult=1,4,16
"""

import random

import datasets
import peft
import torch
import transformers
import trl
from omegaconf import DictConfig

import hydra_optim

UNITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def spelling_task(count: int, seed: int) -> datasets.Dataset:
    """Chats in which the assistant spells out a number's digits."""
    numbers = [str(number) for number in random.Random(seed).sample(range(1000, 10_000), count)]
    prompts = [[{"role": "user", "content": f"Spell {number}."}] for number in numbers]
    answers = [
        [{"role": "assistant", "content": " ".join(UNITS[int(digit)] for digit in number)}] for number in numbers
    ]
    return datasets.Dataset.from_dict({"prompt": prompts, "completion": answers})


@hydra_optim.main("conf", "lora", metric="eval_loss", mode="min", seed="seed")
def main(cfg: DictConfig, run: hydra_optim.Run) -> None:
    cut = {} if cfg.layers is None else {"num_hidden_layers": cfg.layers}
    model = transformers.AutoModelForCausalLM.from_pretrained(cfg.model, dtype=torch.float32, **cut)
    has_gpu = run.device.type == "cuda"
    arguments = trl.SFTConfig(
        num_train_epochs=cfg.epochs,
        per_device_train_batch_size=cfg.batch_size,
        eval_strategy="epoch",
        bf16=has_gpu,
        gradient_checkpointing=False,
    )
    trainer = trl.SFTTrainer(
        model,
        arguments,
        train_dataset=spelling_task(cfg.samples, seed=0),
        eval_dataset=spelling_task(cfg.samples // 4, seed=1),
        processing_class=transformers.AutoTokenizer.from_pretrained(cfg.model),
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    run.fit(trainer)


if __name__ == "__main__":
    main()
