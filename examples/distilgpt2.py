"""Fine-tunes distilgpt2 on the topics of Python's own reference, with the Hugging Face Trainer. It fits a CPU.

python launch.py -l -n 2 --script examples/distilgpt2.py -- '${job_dir}'
"""

import pydoc_data.topics
import sys

import torch
import transformers

MODEL = "distilbert/distilgpt2"
LENGTH = 32

transformers.set_seed(0)
text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:20_000]
tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
pieces = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH, LENGTH)]
examples = [{"input_ids": piece, "labels": piece} for piece in pieces]

model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
model.requires_grad_(False)
model.transformer.h[-1].requires_grad_(True)  # Only the last block learns, to keep it quick.

arguments = transformers.TrainingArguments(
    output_dir=sys.argv[1],
    max_steps=20,
    per_device_train_batch_size=2,
    learning_rate=5e-4,
    logging_steps=1,
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),
)
trainer = transformers.Trainer(model, arguments, train_dataset=examples[8:], eval_dataset=examples[:8])
trainer.train()
trainer.evaluate()
