# Paths are relative to this file. `longrein train longrein.yaml --dry-run` shows every key.
model: HuggingFaceTB/SmolLM2-135M-Instruct # Runs anywhere. Real tasks need a larger model, such as Qwen/Qwen3-8B.
out: runs/terminal

env:
  kind: terminal
  train: tasks/train # Folders in Harbor's or Terminal-Bench's format, or a Parquet, JSON(L) or CSV list of them.
  val: tasks/val
  # check_report: runs/terminal/check/report.json # Leaves out the tasks that `longrein check` rejects.

agent:
  kind: basic
  tools: [bash] # There are also start, view and type, for background and interactive programs.
  max_calls: 3
  command_timeout: 20

rollout:
  tasks_per_step: 2
  group_size: 8
  max_reply_tokens: 128

learner:
  steps: 5
  lr: 2.0e-5
