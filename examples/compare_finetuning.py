"""Fine-tune distilgpt2 on a text through Trainer, in full or with LoRA, for `thinwire compare`.

The text is the Python documentation that comes with the interpreter. The commands that compare
methods with it are in docs/internals/benchmarks.md.

thinwire run -n 2 examples/compare_finetuning.py --method thin --lora --steps 4 --held-out 4
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers
from peft import LoraConfig, get_peft_model

from thinwire.adapters.transformers import compress

MODEL, CONTEXT = "distilbert/distilgpt2", 64

parser = argparse.ArgumentParser()
parser.add_argument("--method", default="auto")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--held-out", type=int, default=64, help="windows to validate on")
parser.add_argument("--lr", type=float, default=2e-4)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output", default="runs/finetuning")
options = parser.parse_args()

# Topics quote each other, so paragraphs are kept once, or validation would be on trained text.
paragraphs = dict.fromkeys(
    " ".join(p.split()) for text in topics.values() for p in text.split("\n\n")
)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
tokens = tokenizer("\n".join(paragraphs), verbose=False)["input_ids"]
windows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
samples = [{"input_ids": window, "labels": window} for window in windows[order]]

transformers.set_seed(options.seed)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
if options.lora:
    model = get_peft_model(model, LoraConfig(r=8, task_type="CAUSAL_LM", fan_in_fan_out=True))

arguments = transformers.TrainingArguments(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=2,
    learning_rate=options.lr,
    warmup_steps=options.steps // 20,
    max_grad_norm=1.0,
    seed=options.seed,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
    ddp_broadcast_buffers=False,
    disable_tqdm=True,
)
held_out, rest = samples[: options.held_out], samples[options.held_out :]
trainer = transformers.Trainer(model, arguments, train_dataset=rest, eval_dataset=held_out)
compress(trainer, options.method)
trainer.train()
loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"validation loss {loss:.4f}")
