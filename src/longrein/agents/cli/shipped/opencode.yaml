version: 1.19.5
package:
  npm:
    # The baseline build also runs on an x86 without AVX2.
    - "opencode-linux-{{ arch | replace('x64', 'x64-baseline') }}@{{ version }}"
    - "@vscode/ripgrep-linux-{{ arch }}@1.18.0"
  on_path: "node_modules/@vscode/ripgrep-linux-{{ arch }}/bin/rg" # Its search tools would try to download one.

command:
  - "{{ package }}/node_modules/opencode-linux-{{ arch | replace('x64', 'x64-baseline') }}/bin/opencode"
  - [run, --format, json]
  - {if: resume, then: --continue, else: [--title, task]} # Given a title, it does not ask the model for one.

config:
  provider:
    longrein:
      npm: "@ai-sdk/openai-compatible"
      options: {baseURL: "{{ base_url }}", apiKey: "{{ api_key }}", timeout: false, headerTimeout: false}
      models:
        "{{ model }}":
          limit: {context: "{{ context }}", output: "{{ max_reply_tokens }}"}
          modalities: {if: sees_images, then: {input: [text, image], output: [text]}}
  enabled_providers: [longrein]
  model: longrein/{{ model }}
  permission: >- # The last rule that matches wins, and a denied tool is not offered. Nobody is there to be asked.
    {{ dict({"*": "allow", "question": "deny"} if tools is none else
    dict({"*": "deny"}, **{}.fromkeys(tools + ["world_*", "external_directory", "doom_loop"], "allow")),
    task="allow" if subagents else "deny") }}
  agent:
    title: {disable: true}
    build: {if: system_prompt, then: {prompt: "{{ system_prompt }}"}}
  instructions: [{if: instructions, then: "{{ home }}/rules.md"}]
  mcp:
    if: mcp_url
    then:
      world: {type: remote, url: "{{ mcp_url }}", oauth: false, timeout: "{{ (1000 * command_timeout) | int + 60000 }}"}
  compaction: {auto: "{{ compaction }}"}
  autoupdate: false
  snapshot: false
  lsp: false
  formatter: false
  share: disabled

env:
  OPENCODE_CONFIG_CONTENT: "{{ config }}"
  OPENCODE_MODELS_PATH: "{{ home }}/models.json"
  OPENCODE_EXPERIMENTAL_BASH_DEFAULT_TIMEOUT_MS: "{{ (1000 * command_timeout) | int }}"
  OPENCODE_EXPERIMENTAL_DISABLE_FILEWATCHER: 1
  OPENCODE_DISABLE_AUTOUPDATE: 1
  OPENCODE_DISABLE_SHARE: 1
  OPENCODE_DISABLE_MODELS_FETCH: 1
  OPENCODE_DISABLE_LSP_DOWNLOAD: 1
  OPENCODE_DISABLE_DEFAULT_PLUGINS: 1
  OPENCODE_DISABLE_EXTERNAL_SKILLS: 1
  OPENCODE_DISABLE_CLAUDE_CODE: 1
  XDG_CACHE_HOME: "{{ home }}/cache"
  XDG_CONFIG_HOME: "{{ home }}/config"
  XDG_DATA_HOME: "{{ home }}/data"
  XDG_STATE_HOME: "{{ home }}/state"

files:
  rules.md: "{{ instructions }}"
  # Without these, each start would read a catalogue of all providers' models and try to install a plugin package.
  models.json: {}
  config/opencode/node_modules/.keep: ""
  config/opencode/package-lock.json: {packages: {"": {dependencies: {"@opencode-ai/plugin": "*"}}}}

reply: >-
  {{ events | selectattr("type", "in", ["step_start", "text"]) | map(attribute="part.text", default="") | list | last }}
# It ends with status 1 after any error, even one that it recovered from.
succeeded: >-
  {{ status in [0, 1] and events | selectattr("type", "in", ["step_start", "step_finish", "error"])
  | map(attribute="part.reason", default="") | list | last | default("") not in ["", "tool-calls"] }}
