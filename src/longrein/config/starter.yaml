# The starter: eight kinds of one-command file task, which a 135M model learns on a laptop.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  kind: terminal
  train: starter:train
  val: starter:val
agent:
  kind: basic
  tool_style: fenced
  max_calls: 1
  command_timeout: 5
  prompts:
    - system: |-
        You are a Linux shell assistant. Answer with exactly one bash command in a code block.

        Task: Save the last lines of log.txt to end.txt.
        Answer:
        ```bash
        tail log.txt > end.txt
        ```
      user: "Task: {task}\nAnswer:"
rollout:
  tasks_per_step: 8
  group_size: 8
  max_reply_tokens: 20
learner:
  steps: 20
  lr: 2.0e-5
validation:
  every: 20
  group_size: 2
checkpoint:
  every: 20
  keep: 1
