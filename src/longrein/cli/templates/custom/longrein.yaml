# Paths are relative to this file. `longrein train longrein.yaml --dry-run` shows every key.
model: HuggingFaceTB/SmolLM2-135M-Instruct
out: runs/custom

env:
  kind: job.py:Shop
  orders: 32

agent:
  kind: python
  function: job.py:run
  max_calls: 3

rollout:
  tasks_per_step: 4
  group_size: 8
  max_reply_tokens: 48

learner:
  steps: 10
  lr: 2.0e-5
  warm_start: # A model this small cannot call tools yet, so its first steps imitate the reference.
    steps: 4
    lr: 1.0e-4
