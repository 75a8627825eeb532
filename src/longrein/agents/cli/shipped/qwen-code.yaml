version: 0.24.4
package:
  conda: [nodejs=24, ripgrep]
  npm: "@qwen-code/qwen-code@{{ version }}"
  on_path: bin/rg

command:
  - "{{ package }}/bin/node"
  - "{{ package }}/node_modules/@qwen-code/qwen-code/cli.js"
  - [--yolo, --auth-type=openai, "--model={{ model }}", "--openai-base-url={{ base_url }}", "--openai-api-key={{ api_key }}"]
  - {if: resume, then: --continue}
  - {if: system_prompt, then: "--system-prompt={{ system_prompt }}"}
  - {if: instructions, then: "--append-system-prompt={{ instructions }}"}

config:
  model:
    generationConfig:
      contextWindowSize: "{{ context }}"
      timeout: 86400000
      modalities: {if: sees_images, then: {image: true}}
  tools:
    core: "{{ tools }}"
    exclude: [{if: not subagents, then: agent}]
  mcpServers:
    if: mcp_url
    then:
      world:
        httpUrl: "{{ mcp_url }}"
        trust: true
        alwaysLoadTools: true
        timeout: "{{ (1000 * command_timeout) | int + 60000 }}"
  general: {enableAutoUpdate: false}
  privacy: {usageStatisticsEnabled: false}

env:
  QWEN_HOME: "{{ home }}"
  QWEN_CODE_NO_RELAUNCH: true # It would start a second Node, with a larger heap.
  # A reply may wait long for its turn in the engine, and these two do not count the gateway's padding.
  QWEN_STREAM_IDLE_TIMEOUT_MS: 0
  QWEN_STREAM_MAX_LIFETIME_MS: 0

files:
  settings.json: "{{ config }}"
