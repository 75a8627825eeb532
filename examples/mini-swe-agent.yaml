# SmolLM2 learns the starter through stock mini-swe-agent, on a laptop. docs/performance.md has the results.
#   longrein train examples/mini-swe-agent.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  kind: terminal
  train: starter:train
  val: starter:val

agent:
  kind: mini-swe-agent
  config: {agent: {instance_template: "{{task}}"}} # Short prompts, to fit a small model.
  prompts: {system: You are a Linux shell assistant. Do the task with one command.}
  max_calls: 1
  command_timeout: 20
  timeout: 300

rollout:
  tasks_per_step: 8
  group_size: 6
  concurrency: 16
  max_reply_tokens: 48

learner:
  steps: 13
  lr: 2.0e-5
  warm_start: # SFT teaches the form of a tool call on two of the eight kinds of task. RL must learn the rest.
    only: ["*-folder", "*-delete"]
    steps: 6
    lr: 5.0e-5

validation: {every: 13, group_size: 1, limit: 64}
checkpoint: {every: 3, keep: 1}
