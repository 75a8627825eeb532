# SmolLM2 learns the starter through a Strands Agent, on a laptop. docs/benchmarks.md has the curve.
#   longrein train examples/strands.yaml agent.python=strands/bin/python
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  kind: terminal
  train: starter:train
  val: starter:val

agent:
  kind: strands
  tools: [bash] # One tool and a short prompt, to fit a small model.
  prompts: {system: You are a Linux shell assistant. Do the task with one command.}
  max_calls: 1
  command_timeout: 5
  timeout: 300

rollout:
  tasks_per_step: 8
  group_size: 6
  concurrency: 48
  max_reply_tokens: 48

learner:
  steps: 24
  lr: 1.0e-5
  warm_start: # Just long enough to learn the form of a tool call.
    steps: 6
    lr: 5.0e-5

validation: {every: 12}
checkpoint: {every: 3, keep: 1}
