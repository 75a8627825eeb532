"""A tool, and a call of it in each model's own form."""

from longrein.core.chat import Rules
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
