"""Fine-tune distilgpt2 on the Zen of Python, through Hugging Face's Trainer.

It downloads 350 MB, and its checkpoint takes 1.6 GB.

thinwire run -n 2 examples/finetune_distilgpt2.py
"""

import codecs
import contextlib
import io

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from thinwire.adapters.transformers import compress

with contextlib.redirect_stdout(io.StringIO()):
    import this  # It prints the text, which it keeps in ROT13.

MODEL = "distilbert/distilgpt2"

tokens = AutoTokenizer.from_pretrained(MODEL)(codecs.decode(this.s, "rot13"))["input_ids"]
windows = torch.tensor(tokens).unfold(0, size=32, step=16)
samples = [{"input_ids": window, "labels": window} for window in windows]

arguments = TrainingArguments(
    "runs/distilgpt2",
    max_steps=6,
    per_device_train_batch_size=2,
    learning_rate=2e-4,
    eval_on_start=True,
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
    ddp_broadcast_buffers=False,
    disable_tqdm=True,
)
model = AutoModelForCausalLM.from_pretrained(MODEL)
trainer = Trainer(model, arguments, train_dataset=samples, eval_dataset=samples)
compression = compress(trainer, "int4")

trainer.train()  # With resume_from_checkpoint=True, the residuals come back too.
before, after = trainer.state.log_history[0]["eval_loss"], trainer.evaluate()["eval_loss"]

if trainer.is_world_process_zero() and compression.wire:
    print(f"loss {after:.4f}, from {before:.4f}, {compression.wire.stats().ratio:.1f}× fewer bytes")
