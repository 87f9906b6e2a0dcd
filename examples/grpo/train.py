"""Teaches distilgpt2 to write positive reviews, with TRL's GRPO and a reward model behind a server. It fits a CPU.

python launch.py -l -n 2 --app examples/grpo/train.py
"""

import json
import urllib.request

import datasets
import hydra
import torch
import transformers
import trl

THINGS = ["film", "book", "meal", "hotel", "concert", "game", "trip", "show"]
OPENINGS = ["The {} was", "I thought that the {} was", "Overall, this {} is", "My friends found the {}"]


@hydra.main(config_path=".", config_name="config", version_base=None)
def main(cfg):
    def sentiment(prompts, completions, **_):
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        with urllib.request.urlopen(cfg.reward_url, json.dumps(texts).encode()) as response:
            return json.load(response)

    transformers.set_seed(0)
    prompts = [opening.format(thing) for thing in THINGS for opening in OPENINGS]
    model = transformers.AutoModelForCausalLM.from_pretrained(cfg.model)
    model.requires_grad_(False)
    model.transformer.h[-1].requires_grad_(True)  # Only the last block learns, to keep it quick.
    arguments = trl.GRPOConfig(
        output_dir=hydra.core.hydra_config.HydraConfig.get().runtime.output_dir,
        max_steps=cfg.steps,
        learning_rate=cfg.lr,
        per_device_train_batch_size=8,
        num_generations=8,
        max_completion_length=8,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = trl.GRPOTrainer(model, sentiment, arguments, datasets.Dataset.from_dict({"prompt": prompts}))
    trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    return sum(rewards[-5:]) / len(rewards[-5:])


if __name__ == "__main__":
    main()
