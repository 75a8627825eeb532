# A stock Strands Agent must run four scripts, each of which names the next. SmolLM2 never gets through by itself, but it
# can go on from two calls. docs/performance.md has the results.
#   python examples/backplay/write_tasks.py
#   longrein train examples/backplay/longrein.yaml agent.python=strands/bin/python
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  kind: terminal
  train: tasks/train
  val: tasks/val

agent:
  kind: strands
  tools: [bash] # One tool and a short prompt, to fit a small model.
  prompts:
    system: You are a Linux shell assistant.
    user: |-
      Run sh a.sh
      <tool_call>
      {"name": "bash", "arguments": {"command": "sh a.sh"}}
      </tool_call>

      {task}
  max_calls: 4
  command_timeout: 20
  timeout: 300

algorithm:
  branch: {kind: backplay}

rollout:
  tasks_per_step: 6
  group_size: 4
  max_reply_tokens: 40

learner: {steps: 20, lr: 4.0e-5}
validation: {every: 20, group_size: 1}
checkpoint: {every: 4, keep: 1}
