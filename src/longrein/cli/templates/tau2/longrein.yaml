# Paths are relative to this file. `longrein train longrein.yaml --dry-run` shows every key.
model: HuggingFaceTB/SmolLM2-135M-Instruct # Runs anywhere. Solving these tasks needs a larger one, such as Qwen/Qwen3-8B.
out: runs/tau2

env:
  kind: tau2
  domain: retail # Or airline, telecom, or a list.
  train: [tasks.json, train] # A task of your own, and tau2's split.
  val: test
  limit: 2 # Remove this line, and raise the next two, for a real run.
  max_turns: 2
  user: {kind: embedded, max_tokens: 48} # A frozen copy of the model plays the customer, so no key is needed.
  # user: {kind: openai, base_url: "https://api.openai.com/v1", model: gpt-4.1}
  # user: {kind: bedrock, region: us-west-2, model: global.anthropic.claude-opus-4-6-v1}
  # judge: {kind: openai, base_url: "https://api.openai.com/v1", model: gpt-4.1} # 40 of Sierra's retail tasks need one.

agent:
  kind: basic # Or strands.

rollout:
  tasks_per_step: 2
  group_size: 2
  max_reply_tokens: 48

learner:
  steps: 2
  lr: 2.0e-5
