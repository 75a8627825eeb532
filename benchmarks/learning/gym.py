"""Three of reasoning-gym's tasks, at sizes that SmolLM2-135M can learn, for longrein and for TRL's GRPOTrainer.

Both get the same prompts, the same reward function and the same GRPO settings. The held-out reward is of greedy
replies, and the time for it is left out, as is the time to load the model.
"""

import json
import random
import re
import sys
import time
from functools import cache
from pathlib import Path

TASKS = {
    "chain_sum": {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1},
    "products": {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1},
    "needle_haystack": {"min_num_statements": 2, "max_num_statements": 3},
}
MODEL, SYSTEM = "HuggingFaceTB/SmolLM2-135M-Instruct", "Reply with the answer only."
STEPS, EVERY, PROMPTS, GROUP, TOKENS, TEMPERATURE, LR = 12, 4, 4, 8, 12, 1.0, 5e-5
CONFIG = {
    "model": MODEL,
    "env": {"kind": "dataset", "train": "train.jsonl", "val": "val.jsonl"}
    | {"rewards": [{"function": f"{__file__}:score"}]},
    "rollout": {"tasks_per_step": PROMPTS, "group_size": GROUP, "max_reply_tokens": TOKENS, "temperature": TEMPERATURE},
    "learner": {"steps": STEPS, "lr": LR},
    "validation": {"every": EVERY, "group_size": 1, "temperature": 0},
}
_HELD_OUT, _TRAINED = 40, 48
"""Of each task."""


def score(completions, task, entry, **_):
    """reasoning-gym's own verifiers, on the answer in each reply."""
    rows = zip((completion[-1]["content"] for completion in completions), task, entry, strict=True)
    return [_verifier(name)(_answer(text, name), json.loads(own)) for text, name, own in rows]


def _answer(text, task):
    """A name is the reply's first word, and a result is its last number."""
    pattern = r"^\s*([\w'-]+)" if task == "needle_haystack" else r"-?\d+"
    return (re.findall(pattern, text) or [None])[-1]


@cache
def _verifier(task):
    import reasoning_gym

    return reasoning_gym.create_dataset(task, **TASKS[task]).score_answer


def write_rows(folder):
    """No question is there twice."""
    import reasoning_gym

    splits = {"train": [], "val": []}
    for task, settings in TASKS.items():
        entries = {each["question"]: each for each in reasoning_gym.create_dataset(task, seed=0, size=400, **settings)}
        rows = [
            {"prompt": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]}
            | {"task": task, "entry": json.dumps(entry)}
            for question, entry in entries.items()
        ]
        random.Random(0).shuffle(rows)
        splits["val"] += rows[:_HELD_OUT]
        splits["train"] += rows[_HELD_OUT:][:_TRAINED]
    for split, rows in splits.items():
        (Path(folder) / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def trl(out, folder, changes):
    """Gives the curve. `changes` are to the GRPOConfig, as JSON."""
    import torch
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from longrein.models.device import choose
    from longrein.system.heap import keep_freed_memory

    keep_freed_memory()
    (device, dtype), curve, times = choose("auto", "auto"), [], []
    train, val = ([*map(json.loads, (Path(folder) / f"{split}.jsonl").open())] for split in ("train", "val"))

    def validate(step):
        tokenizer, rewards = trainer.processing_class, []
        for task in TASKS:
            rows = [row for row in val if row["task"] == task]
            texts = tokenizer.apply_chat_template(
                [r["prompt"] for r in rows], add_generation_prompt=True, tokenize=False
            )
            inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(device)
            with torch.no_grad():
                ids = trainer.model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, use_cache=True)
            replies = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
            rewards += score([[{"content": text}] for text in replies], [task] * len(rows), [r["entry"] for r in rows])
        curve.append({"episodes": step * PROMPTS * GROUP, "seconds": sum(times), "reward": sum(rewards) / len(rewards)})
        print(curve[-1], file=sys.stderr)

    class Curve(TrainerCallback):
        def on_step_begin(self, *_, **__):
            if not curve:
                validate(0)
            self.began = time.monotonic()

        def on_step_end(self, _, state, *__, **___):
            times.append(time.monotonic() - self.began)
            if state.global_step % EVERY == 0:
                validate(state.global_step)

    options = {
        "num_generations": GROUP,
        "max_completion_length": TOKENS,
        "max_steps": STEPS,
        "temperature": TEMPERATURE,
    }
    options |= {"learning_rate": LR, "lr_scheduler_type": "constant", "adam_beta2": 0.99}
    options |= {"per_device_train_batch_size": 16, "gradient_accumulation_steps": PROMPTS * GROUP // 16}
    options |= {"gradient_checkpointing": False, "use_cpu": device.type == "cpu", "bf16": dtype == torch.bfloat16}
    options |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    arguments = GRPOConfig(out, **options | json.loads(changes))
    trainer = GRPOTrainer(MODEL, score, arguments, Dataset.from_list(train), callbacks=[Curve()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return curve
