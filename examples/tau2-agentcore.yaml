# Strands serves tau2's customers, played by a model on Bedrock. Episodes run on AgentCore: see docs/agentcore.md.
# The trainer and the worker both read this file. To play the episodes here, add rollout.runner=null.
#   longrein train examples/tau2-agentcore.yaml rollout.runner.arn=ARN rollout.runner.bucket=BUCKET gateway.public_url=URL
model: Qwen/Qwen3-8B

env:
  kind: tau2
  domain: [airline, retail, telecom]
  train: train
  val: test
  markup_penalty: 1
  user:
    kind: bedrock
    region: us-west-2
    model: global.anthropic.claude-opus-4-6-v1
    temperature: 1.0
    max_tokens: 2048

agent:
  kind: strands

engine:
  kind: vllm

gateway:
  host: 0.0.0.0
  port: 8000

rollout:
  max_context: 32768
  max_reply_tokens: 2048
  template_args: {enable_thinking: false}
  runner:
    kind: agentcore
    arn: ???
    bucket: ???

validation:
  group_size: 4 # for pass^1 to pass^4
