# Paths are relative to this file. `longrein train longrein.yaml --dry-run` shows every key.
model: HuggingFaceTB/SmolLM2-135M-Instruct # Runs anywhere. Real issues need a larger model, such as Qwen/Qwen3-8B.
out: runs/swe

env:
  kind: swe
  train: train.jsonl # Or a Parquet file, or hf:SWE-Gym/SWE-Gym:train.
  val: val.jsonl # Or hf:princeton-nlp/SWE-bench_Verified:test.
  # The samples run on this machine's own python3 and git. For published instances, remove this line to pull
  # their images, or name your own, as in sifs/{instance_id}.sif.
  image: host

agent:
  kind: basic # Or opencode.
  tools: [bash]
  max_calls: 3
  command_timeout: 20

rollout:
  tasks_per_step: 2
  group_size: 4
  max_reply_tokens: 128

learner:
  steps: 2
  lr: 2.0e-5
