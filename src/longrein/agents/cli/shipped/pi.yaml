version: 0.73.1
package:
  conda: [nodejs=24, ripgrep, fd-find]
  npm: "@mariozechner/pi-coding-agent@{{ version }}"
  on_path: [bin/rg, bin/fd] # Its search tools would try to download them.

command:
  - "{{ package }}/bin/node"
  - "{{ package }}/node_modules/@mariozechner/pi-coding-agent/dist/cli.js"
  - [--print, --offline, --provider, longrein, --model, "{{ model }}"]
  - {if: resume, then: --continue}
  - {if: system_prompt, then: [--system-prompt, "{{ home }}/system.md"]}
  - {if: instructions, then: [--append-system-prompt, "{{ home }}/rules.md"]}
  - {if: tools, then: [--tools, "{{ tools | join(',') }}"]}

config:
  compaction: {enabled: "{{ compaction }}", reserveTokens: "{{ context // 4 }}", keepRecentTokens: "{{ context // 4 }}"}
  retry: {provider: {timeoutMs: 86400000}} # A reply may wait long for its turn in the engine.

env:
  PI_CODING_AGENT_DIR: "{{ home }}"

files:
  settings.json: "{{ config }}"
  system.md: "{{ system_prompt }}"
  rules.md: "{{ instructions }}"
  models.json:
    providers:
      longrein:
        api: openai-completions
        baseUrl: "{{ base_url }}"
        apiKey: "{{ api_key }}"
        models:
          - id: "{{ model }}"
            contextWindow: "{{ context }}"
            maxTokens: "{{ max_reply_tokens }}"
            input: [text, {if: sees_images, then: image}]
