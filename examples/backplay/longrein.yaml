# Stock Claude Code must run four scripts, each of which names the next. SmolLM2 cannot even write the first tool call,
# but it can go on from two. docs/performance.md has the results.
#   python examples/backplay/write_tasks.py && longrein train examples/backplay/longrein.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  kind: terminal
  train: tasks/train
  val: tasks/val

agent:
  kind: claude-code
  tools: [Bash] # One tool and a short prompt, to fit a small model.
  prompts:
    system: |-
      You are a Linux shell assistant. Reply as in this example:
      <tool_call>
      {"name": "Bash", "arguments": {"command": "ls"}}
      </tool_call>
  config: {includeGitInstructions: false, attribution: {commit: "", pr: ""}}
  max_calls: 4
  command_timeout: 20
  timeout: 300

algorithm:
  branch: {kind: backplay}

rollout:
  tasks_per_step: 6
  group_size: 4
  max_reply_tokens: 40

learner: {steps: 12, lr: 2.0e-5}
validation: {every: 12, group_size: 1}
checkpoint: {every: 4, keep: 1}
