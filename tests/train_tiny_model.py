"""One process of a tiny training run, which writes the rows of each of its steps to a file.

train_tiny_model.py plain|sft DATA FOLDER, with the rank in the environment as torchrun sets it
"""

import json
import sys
from pathlib import Path

import torch
import transformers

import tokenmill


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=104, **sizes))


def build(kind, loader, folder, model=None, **options):
    """A trainer, and the list in which it notes each forward pass's step and documents."""
    seen, more = [], {}
    base, config = tokenmill.Trainer, transformers.TrainingArguments
    if kind == "sft":
        import trl

        base, config = type("Tuner", (tokenmill.TrainerMixin, trl.SFTTrainer), {}), trl.SFTConfig
        saved = Path(next(iter(loader._datasets.values())).table.folder.url, ".tokenmill/tokenizer")
        more["processing_class"] = transformers.AutoTokenizer.from_pretrained(saved)

    class Noting(base):
        def training_step(self, model, inputs, *others):
            rows = inputs["input_ids"]
            if "attention_mask" in inputs:
                rows = [row[mask == 1] for row, mask in zip(rows, inputs["attention_mask"], strict=True)]
            seen.append((self.state.global_step, [row.tolist() for row in rows]))
            return super().training_step(model, inputs, *others)

    keywords = {name: options.pop(name) for name in ("data_collator", "eval_dataset") if name in options}
    usual = {
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "save_steps": 3,
        "learning_rate": 1e-2,
        "disable_tqdm": True,
    }
    arguments = config(str(folder), **usual | options)
    return Noting(model or tiny_llama(), arguments, train_dataset=loader, **more, **keywords), seen


def by_step(seen):
    steps = {}
    for step, rows in seen:
        steps.setdefault(step, []).extend(rows)
    return steps


if __name__ == "__main__":
    kind, data, folder = sys.argv[1:]
    loader = tokenmill.load(data, global_batch_size=16, shuffle=True)
    trainer, seen = build(kind, loader, folder, num_train_epochs=2, ddp_backend="gloo")
    trainer.train()
    Path(folder, f"seen-{trainer.args.process_index}.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()
