# Trains SmolLM2 on the starter through CAMEL's ChatAgent, on a laptop.
#   longrein train examples/camel.yaml agent.python=camel/bin/python
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  kind: terminal
  train: starter:train
  val: starter:val

agent:
  kind: camel
  tools: [shell_exec] # One tool and a short prompt, to fit a small model.
  prompts: {system: You are a Linux shell assistant. Do the task with one command.}
  max_calls: 1
  command_timeout: 20
  timeout: 300

rollout:
  tasks_per_step: 8
  group_size: 6
  concurrency: 48
  max_reply_tokens: 72

learner:
  steps: 18
  lr: 2.0e-5
  warm_start: # SFT teaches the form of a tool call on two of the eight kinds of task. RL must learn the rest.
    only: ["*-folder", "*-delete"]
    steps: 3
    lr: 5.0e-5

validation: {every: 18}
checkpoint: {every: 3, keep: 1}
