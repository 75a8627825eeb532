# Stock Claude Code must read a note and then do what it says. SmolLM2 never does both by itself, so its groups start
# from the reference solution's first command, and later from the beginning. docs/performance.md has the results.
#   longrein train examples/backplay.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  kind: terminal
  train: starter:look-train
  val: starter:look-val
  only: ["*-create", "*-folder", "*-delete"]
  limit: 24

agent:
  kind: claude-code
  tools: [Bash] # One tool and a short prompt, to fit a small model.
  prompts: {system: You are a Linux shell assistant.}
  config: {includeGitInstructions: false, attribution: {commit: "", pr: ""}}
  max_calls: 2
  command_timeout: 20
  timeout: 300

algorithm:
  branch: {kind: backplay}

rollout:
  tasks_per_step: 6
  group_size: 6
  concurrency: 18
  max_reply_tokens: 40

learner: {steps: 20, lr: 2.0e-5}
validation: {every: 20, group_size: 2}
checkpoint: {every: 4, keep: 1}
