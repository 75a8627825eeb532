"""A tool, and a call of it in each model's own form."""

from longrein.core.chat import Request, Rules, tool_call
from longrein.core.tokens import as_tokens
from longrein.learner.tree import TokenTree

RULES = Rules(seed=0, temperature=0.7, max_reply_tokens=500)
HELLO = [{"role": "user", "content": "hello"}]
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": PARAMETERS}}]
ARGUMENTS = {"path": "7", "lines": 7}
JSON_CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "7", "lines": 7}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function=read>\n<parameter=path>\n7\n</parameter>\n<parameter=lines>\n7\n</parameter>\n"
    "</function>\n</tool_call>"
)
BARE_CALL = '{"name": "read", "parameters": {"path": "7", "lines": 7}}'
FORMS = {
    "qwen2_5": JSON_CALL,
    "qwen3": f"<think>\nWhy.\n</think>\n\n{JSON_CALL}",
    "qwen3_coder": XML_CALL,
    "qwen3_5_think": f"Why.\n</think>\n\n{XML_CALL}",
    "llama3_1": BARE_CALL,
    "llama3_2": BARE_CALL,
    "smollm2": JSON_CALL,
    "llama3": JSON_CALL,
    "gemma3": JSON_CALL,
}


def branches(session):
    tree = TokenTree.of([call.tokens[:-1] for call in session.calls])
    return len(tree.starts)


_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
FAMILIES = {
    "qwen3": "hermes",
    "qwen3_5_think": "qwen3_coder",
    "qwen3_coder_v2": "qwen3_coder",
    "nemotron_3_nano": "qwen3_coder",
    "glm4moe": "glm",
    "glm5": "glm",
    "llama3_1": "llama3_json",
    "deepseekv4_1_flash": "deepseek_v4",
    "lfm2": "lfm2",
    "lfm2_2_5_v4": "lfm2",
    "olmo3_instruct": "olmo3",
    "mistral_medium_3_5": "mistral",
    "gemma4_v10": "gemma4",
    "gptoss": "gpt_oss",
    "muse_spark": "muse",
    "inkling": "inkling",
}
"""A template of each family, and its format."""


def calling(*arguments, **fields):
    calls = [tool_call("read", each) for each in arguments]
    return {"role": "assistant", "content": "", **fields, **({"tool_calls": calls} if calls else {})}


def written(template, reply, tools=TOOLS):
    """The text that the model would sample for this reply."""
    return template.tokenizer.decode(template.write(Request(HELLO, tools), reply)[:-1])


def read(template, text, tools=TOOLS):
    request, reply = Request(HELLO, tools), template.tokenizer.encode(text, add_special_tokens=False)
    return template.parse(request, template.render(request), as_tokens([*reply, min(template.stop_ids)]))[0]


def arguments_of(message):
    return [call["function"]["arguments"] for call in message.get("tool_calls", ())]


def tools_for(arguments):
    properties = {key: {"type": _KINDS.get(type(value), "null")} for key, value in arguments.items()}
    return with_schema({"type": "object", "properties": properties})


def with_schema(parameters):
    return [{"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": parameters}}]
