"""A multi-turn benchmark: the agent reads a note in its sandbox, and then does what the note says.

Its sixteen kinds of task go from one plain command to a pipeline. The held-out tasks have other wordings and names.
Every run starts from one model, which a warm start has taught the four easiest kinds.
"""

import random
from itertools import product

from longrein.envs.terminal.reference import TURN_BY_TURN
from longrein.envs.terminal.starter import NAMES, WORDS, Exercise

# Each kind's solution, its test, and its wordings, of which the last two are held out. The files {a} and {b} hold
# three and two lines, {f} is a folder, and {new} and {d} do not exist.
KINDS = {
    "create": ("touch {new}", "-f {new} && ! -s {new}",
        "Create an empty file named {new}.|Touch the file {new}.|Make a new empty file {new}.|"
        "Add an empty file called {new}.|An empty file {new} is needed.|Please start a blank file named {new}."),
    "folder": ("mkdir {d}", "-d {d}",
        "Create a directory named {d}.|Make the folder {d}.|Make a new directory {d}.|"
        "Add a folder called {d}.|A directory {d} is needed.|Please set up a folder named {d}."),
    "delete": ("rm {a}", "! -e {a} && -f {b}",
        "Delete the file {a}.|Remove {a}.|Get rid of the file {a}.|"
        "Erase {a}.|The file {a} must be deleted.|Please throw away {a}."),
    "copy": ("cp {a} {new}", "$(<{a}) == $'{A}' && $(<{new}) == $'{A}'",
        "Copy the file {a} to {new}.|Copy {a} as {new}.|Make a copy of {a} named {new}.|"
        "Duplicate {a} as {new}.|The file {a} must be copied to {new}.|Please back up {a} as {new}."),
    "rename": ("mv {a} {new}", "! -e {a} && $(<{new}) == $'{A}'",
        "Rename the file {a} to {new}.|Move {a} to {new}.|Change the name of {a} to {new}.|"
        "Give {a} the name {new}.|The file {a} must be renamed {new}.|Please rename {a} as {new}."),
    "write": ("echo {word} > {new}", "$(<{new}) == {word}",
        'Echo "{word}" into the file {new}.|Write "{word}" to {new}.|Save the word {word} in {new}.|'
        'Put the text "{word}" in {new}.|The file {new} must say "{word}".|Please write the word {word} into {new}.'),
    "chmod": ("chmod +x {a}", "-f {a} && -x {a}",
        "Make the file {a} executable.|Add execute permission to {a}.|Use chmod to let {a} be run.|"
        "Mark {a} as executable.|The file {a} must be executable.|Please allow executing {a}."),
    "sort": ("sort {a} > {new}", "$(<{new}) == $(sort <<< $'{A}')",
        "Sort {a} and save the output to {new}.|Sort the lines of {a} into {new}.|Write {a}, sorted, to {new}.|"
        "Put the sorted lines of {a} in {new}.|The file {a} must be sorted into {new}.|Please sort {a} to {new}."),
    "move": ("mv {a} {f}", "! -e {a} && -f {f}/{a}",
        "Move {a} into the folder {f}.|Move the file {a} to the directory {f}.|Put {a} inside the folder {f}.|"
        "File {a} away in the folder {f}.|The file {a} must be moved into {f}/.|Please move {a} under {f}/."),
    "prune": ("rm -r {f}", "! -e {f} && -f {a}",
        "Delete the folder {f} recursively.|Remove the directory {f} and all in it.|Get rid of the folder {f}.|"
        "Erase the directory {f}.|The folder {f} must be deleted.|Please remove {f}/ with its files."),
    "append": ("echo {word} >> {a}", "$(<{a}) == $'{A}\\n{word}'",
        'Append "{word}" to {a}.|Add the line {word} to the end of {a}.|Echo "{word}" onto the end of {a}.|'
        'Append the word {word} to the file {a}.|The line "{word}" must be appended to {a}.|'
        'Please extend {a} with the line "{word}".'),
    "join": ("cat {a} {b} > {new}", "$(<{new}) == $'{A}\\n{B}'",
        "Concatenate {a} and {b} into {new}.|Join {a} and {b} as {new}.|Cat {a} and {b} to {new}.|"
        "Combine {a} and {b} in {new}.|The files {a} and {b} must be merged into {new}.|"
        "Please put {a} and then {b} into {new}."),
    "link": ("ln -s {a} {new}", "-L {new} && $(<{new}) == $'{A}'",
        "Create a symbolic link to {a} named {new}.|Symlink {a} as {new}.|Link {a} to {new} with ln -s.|"
        "Make {new} a symlink to {a}.|A symbolic link to {a} is needed at {new}.|Please soft-link {a} as {new}."),
    "grep": ("grep {first} {a} > {new}", "$(<{new}) == {first}",
        'Grep for "{first}" in {a} and save the output to {new}.|Save the lines of {a} with "{first}" to {new}.|'
        'Search {a} for "{first}", and write the matches to {new}.|Filter {a} by "{first}" into {new}.|'
        'The lines with "{first}" in {a} must go to {new}.|Please grep "{first}" from {a} into {new}.'),
    "head": ("head -n 1 {a} > {new}", "$(<{new}) == {first}",
        "Save the first line of {a} to {new}.|Use head to put one line of {a} in {new}.|"
        "Write the top line of {a} to {new}.|Copy only the first line of {a} to {new}.|"
        "The first line of {a} must go to {new}.|Please take line one of {a} into {new}."),
    "count": ("cat {a} {b} | wc -l > {new}", "$(<{new}) == 5",
        "Count the lines of {a} and {b} together into {new}.|Save the total number of lines in {a} and {b} to {new}.|"
        "Pipe {a} and {b} to wc -l, and save it to {new}.|Write to {new} how many lines {a} and {b} have in all.|"
        "The line total of {a} and {b} must go to {new}.|Please total the lines of {a} and {b} in {new}."),
}  # fmt: skip
OPENINGS = {
    "train": ["Read {} and do what it says.", "Follow the note in {}.", "Your task is written in {}."],
    "val": ["Do as {} tells you.", "See {} for what to do."],
}
CONFIG = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "env": {"kind": "terminal", "train": "train", "val": "val"},
    "agent": {"tool_style": "fenced", "max_calls": 2, "command_timeout": 2}
    | {"prompts": {"system": "You are a Linux shell assistant. Answer with one bash command in a code block."}},
    "rollout": {"tasks_per_step": 8, "group_size": 4, "max_reply_tokens": 24},
    "learner": {"steps": 32, "lr": 2e-5, "minibatches": 2},
    "validation": {"every": 8, "group_size": 1, "temperature": 0},
}
WARM_START = ["learner.warm_start={only: ['*-create', '*-folder', '*-delete', '*-copy'], steps: 6, lr: 5.0e-5}"]
WARM_START += ["learner.steps=6", "validation.limit=1"]


def write_tasks(folder):
    """64 to train on, and 128 held out."""
    for split, wordings in {"train": range(4), "val": [4, 5] * 4}.items():
        rng = random.Random(split)
        for (number, wording), kind in product(enumerate(wordings), KINDS):
            _exercise(kind, wording, rng, split).write(folder / split / f"{split}-{number}-{kind}")


def _exercise(kind, wording, rng, split):
    (a, b, new, d, f, note), words = rng.sample(NAMES[split].split(), 6), rng.sample(WORDS.split(), 6)
    lines = {"A": sorted(words[:3], reverse=True), "B": words[3:5]}
    fields = {"a": f"{a}.txt", "b": f"{b}.txt", "new": f"{new}.txt", "d": d, "f": f, "word": words[5]}
    fields |= {"first": lines["A"][0]} | {name: r"\n".join(own) for name, own in lines.items()}
    solution, condition, wordings = (text.format(**fields) for text in KINDS[kind])
    files = {f"{a}.txt": lines["A"], f"{b}.txt": lines["B"], f"{f}/old.txt": words[:1]}
    files[note := f"{note}.md"] = [wordings.split("|")[wording]]
    opening, solution = rng.choice(OPENINGS[split]).format(note), f"{TURN_BY_TURN}\ncat {note}\n{solution}"
    return Exercise(kind, opening, solution, condition, {name: "\n".join(own) + "\n" for name, own in files.items()})
