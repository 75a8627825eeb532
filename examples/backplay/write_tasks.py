"""Writes Harbor tasks of four commands beside this file. Each script names the next, and the last one does the work."""

import random
from pathlib import Path

WORDS = {
    "train": "notes report draft data todo plan index budget letter recipe photo config backup memo list output",
    "val": "invoice agenda journal poem ticket survey minutes essay ledger roster menu diary outline receipt",
}


def write(folder, scripts):
    files = {
        "task.toml": '[environment]\ndocker_image = "host"\nworkdir = "/app"\n',
        "instruction.md": f"Run sh {scripts[0]}\n",
        "solution/solve.sh": "# longrein: one line a turn\n" + "".join(f"sh {script}\n" for script in scripts),
        "tests/test.sh": f'[ "$(uniq /app/log | xargs)" = "{" ".join(scripts)}" ]\n'
        "echo $((! $?)) >/logs/verifier/reward.txt\n",
    }
    for script, said in zip(scripts, [*(f"Run sh {later}" for later in scripts[1:]), "That is all."], strict=True):
        files[f"environment/{script}"] = f"echo {script} >>log; echo {said}\n"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


for split, count in (("train", 6), ("val", 32)):
    for number in range(count):
        names = random.Random(f"{split} {number}").sample(WORDS[split].split(), 4)
        write(Path(__file__).with_name("tasks") / split / f"relay-{number}", [f"{name}.sh" for name in names])
