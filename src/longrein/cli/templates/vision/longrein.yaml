# Paths are relative to this file. `longrein train longrein.yaml --dry-run` shows every key.
# It needs Chromium and its driver, as from `apt-get install chromium chromium-driver`.
model: HuggingFaceTB/SmolVLM-256M-Instruct
out: runs/vision

env:
  kind: browser.py:MiniWob
  page: click-link
  train: 1000
  val: 100

agent:
  prompts: {system: ""}

rollout:
  processor_args: {do_image_splitting: false} # One tile of 64 tokens for a screenshot, and not 13.
  tasks_per_step: 8
  group_size: 8
  max_reply_tokens: 6

learner:
  steps: 12
  lr: 2.0e-5
  token_budget: 512 # It saves memory.

validation:
  every: 12
