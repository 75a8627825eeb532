"""Runs under vLLM's interpreter. Reads cases from standard input, and writes vLLM's calls to a file."""

import json
import sys
from functools import cache
from pathlib import Path

from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.tool_parsers import ToolParserManager

tokenizer = cache(AutoTokenizer.from_pretrained)


def calls(case):
    request = ChatCompletionRequest(model="any", messages=[], tools=case["tools"], tool_choice="auto")
    parser = ToolParserManager.get_tool_parser(case["parser"])(tokenizer(case["folder"]), request.tools)
    found = parser.extract_tool_calls(case["text"], request).tool_calls
    return [{"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in found]


Path(sys.argv[1]).write_text(json.dumps([calls(case) for case in json.load(sys.stdin)]))
