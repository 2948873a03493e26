"""The rules for what requests nest: messages, their parts and tools, in each API's own form.

Apps send a model's earlier answers back as the SDK gave them, so what the SDKs add to an answer for
their own use (`parsed`, `annotations`, `index`) is dropped, not refused.
"""

from . import rules
from .rules import (
    ByType,
    Each,
    Refuse,
    Rule,
    Rules,
    Shape,
    TextOr,
    data,
    drop,
    flag,
    same,
    schema,
    text,
)
from .spellings import Arguments, ChatTurns, Filled, Numbered, Plain, UserTurn, Usual

STORED = Refuse("it needs something stored, and this service stores nothing")
FETCHED = Refuse("nothing is fetched, so media must be inline")

# vLLM takes a part's `uuid` as the key of its media cache.
CACHE_HINTS: Rules = same(drop, "cache_control prompt_cache_breakpoint uuid")

_DATA_URL = rules.Media(
    r"data:([A-Za-z0-9_.+-]{1,80}/[A-Za-z0-9_.+-]{1,80})(?:;[^;,]{0,300}){0,8};base64,"
)
INLINE = rules.Media(_DATA_URL.head, bare=True)
_EXTENSIONS = "pdf txt md csv tsv json xml html rtf odt doc docx ppt pptx xls xlsx"
_MEDIA = TextOr(Shape({"url": _DATA_URL, "detail": Usual(text, ("auto",))}), string=_DATA_URL)
_INPUT_AUDIO = Shape({"data": INLINE, "format": text})
_FILE: Rules = {
    "file_data": INLINE,
    "filename": rules.FileName(tuple(_EXTENSIONS.split())),
    "file_id": STORED,
    "file_url": FETCHED,
}
_FUNCTION_FIELDS = {**same(text, "name description"), "parameters": schema, "strict": flag}
_CUSTOM_TOOL: Rules = {"name": text, "description": text, "format": data}

# Chat Completions.

FUNCTION = Shape(_FUNCTION_FIELDS)
_CHAT_TOOL = ByType(
    {
        "function": {"function": FUNCTION},
        "custom": {"custom": Shape(_CUSTOM_TOOL)},
    },
    common=CACHE_HINTS,
)
CHAT_TOOLS = Usual(Each(Filled(_CHAT_TOOL, {"type": "function"})), ([],))
_CHAT_PART = ByType(
    {
        "text": {"text": text},
        "refusal": {"refusal": text},
        "thinking": {"thinking": text},
        "image_url": {"image_url": _MEDIA},
        "audio_url": {"audio_url": _MEDIA},
        "video_url": {"video_url": _MEDIA},
        "input_audio": {"input_audio": _INPUT_AUDIO},
        "file": {"file": Shape(_FILE)},
    },
    # LangChain gives each part an id, which would link the requests of a conversation.
    common={**CACHE_HINTS, "id": drop, "index": drop},
)
CHAT_CONTENT = TextOr(Each(TextOr(_CHAT_PART)))
_FUNCTION_CALL = Shape(
    {"name": text, "arguments": Arguments(data), "parsed_arguments": drop, "index": drop}
)
_TOOL_CALL = Shape(
    {
        **same(text, "id type"),
        "function": _FUNCTION_CALL,
        "custom": Shape({"name": text, "input": text}),
        "index": drop,
    }
)
_TOOL_CALLS = Usual(Each(Filled(_TOOL_CALL, {"type": "function"})), ([],))
_CHAT_MESSAGE = Shape(
    {
        **same(text, "role name refusal reasoning reasoning_content tool_call_id"),
        "content": Plain(CHAT_CONTENT, "text"),
        "tool_calls": _TOOL_CALLS,
        "function_call": _FUNCTION_CALL,
        "audio": STORED,
        **same(drop, "annotations parsed provider_specific_fields"),
        **CACHE_HINTS,
    },
    nullable=("content",),
)
_CHAT_TURNS = Numbered(Each(_CHAT_MESSAGE), "tool_call_id", "tool_calls", ("id",))
# A tool's message names the tool, which servers look up. Any other names a person or an agent.
CHAT_MESSAGES = ChatTurns(_CHAT_TURNS, ("tool", "function"))
NAMED_MESSAGES = ChatTurns(
    _CHAT_TURNS, ("tool", "function", "system", "developer", "user", "assistant")
)

# Responses.

_RESPONSE_PART = ByType(
    {
        "input_text": {"text": text},
        "output_text": {"text": text, "annotations": data, "logprobs": drop, "parsed": drop},
        "refusal": {"refusal": text},
        "reasoning_text": {"text": text},
        "summary_text": {"text": text},
        "input_image": {"image_url": _DATA_URL, "detail": text, "file_id": STORED},
        "input_audio": {"input_audio": _INPUT_AUDIO},
        "input_file": {**_FILE, "detail": text},
    },
    common=CACHE_HINTS,
)
_RESPONSE_CONTENT = TextOr(Each(_RESPONSE_PART))
_RESPONSE_TEXT = Plain(_RESPONSE_CONTENT, "input_text")
_CALL: Rules = {**same(text, "call_id name namespace"), **same(drop, "caller id status")}
_RESPONSE_ITEM = ByType(
    {
        "message": {"role": text, "content": _RESPONSE_TEXT, "phase": text},
        "reasoning": {**same(_RESPONSE_CONTENT, "summary content"), "encrypted_content": text},
        "function_call": {**_CALL, "arguments": Arguments(text), "parsed_arguments": drop},
        "function_call_output": {**_CALL, "output": _RESPONSE_TEXT},
        "custom_tool_call": {**_CALL, "input": text},
        "custom_tool_call_output": {**_CALL, "output": _RESPONSE_TEXT},
    },
    common={"id": text, "status": text},
)
RESPONSE_INPUT = UserTurn(Numbered(Each(Filled(_RESPONSE_ITEM, {"type": "message"})), "call_id"))
_TOOL_USE: Rules = {
    "defer_loading": flag,
    "allowed_callers": Refuse("only the model itself can call a tool", harmless=(["direct"],)),
}
_APP_TOOLS: dict[str, Rules] = {
    "function": {**_FUNCTION_FIELDS, **_TOOL_USE, "output_schema": data},
    "custom": {**_CUSTOM_TOOL, **_TOOL_USE},
}
_NAMESPACE = {**same(text, "name description"), "tools": Each(ByType(_APP_TOOLS))}
RESPONSE_TOOL = ByType({**_APP_TOOLS, "namespace": _NAMESPACE})

# Messages.

_TEXT_BLOCK: Rules = {"text": text, "citations": data, "parsed_output": drop}
_BASE64_SOURCE: Rules = {"media_type": text, "data": INLINE}
_IMAGE_BLOCK: Rules = {"source": ByType({"base64": _BASE64_SOURCE}, code="media_not_inline")}


def _blocks(kinds: dict[str, Rules]) -> Rule:
    return TextOr(Each(ByType(kinds, common=CACHE_HINTS)))


TEXT_BLOCKS = _blocks({"text": _TEXT_BLOCK})
_DOCUMENT_SOURCE = ByType(
    {
        "base64": _BASE64_SOURCE,
        "text": {"media_type": text, "data": text},
        "content": {"content": _blocks({"text": _TEXT_BLOCK, "image": _IMAGE_BLOCK})},
    },
    code="media_not_inline",
)
_RESULT_BLOCKS: dict[str, Rules] = {
    "text": _TEXT_BLOCK,
    "image": _IMAGE_BLOCK,
    "document": {"source": _DOCUMENT_SOURCE, "title": text, "context": text, "citations": data},
    "search_result": {"source": text, "title": text, "content": TEXT_BLOCKS, "citations": data},
    "tool_reference": {"tool_name": text},
}
_MESSAGE_BLOCKS: dict[str, Rules] = {
    **_RESULT_BLOCKS,
    "thinking": {"thinking": text, "signature": text},
    "redacted_thinking": {"data": text},
    "tool_use": {"id": text, "name": text, "input": data, "caller": drop},
    "tool_result": {
        "tool_use_id": text,
        "content": Plain(_blocks(_RESULT_BLOCKS), "text"),
        "is_error": Usual(flag, (False,)),
    },
}
_ANTHROPIC_MESSAGE = Shape({"role": text, "content": Plain(_blocks(_MESSAGE_BLOCKS), "text")})
ANTHROPIC_MESSAGES = Numbered(Each(_ANTHROPIC_MESSAGE), "", "content", ("id", "tool_use_id"))
_ANTHROPIC_TOOL = ByType(
    {
        "custom": {
            "type": drop,
            **same(text, "name description"),
            "input_schema": schema,
            "input_examples": data,
            **same(flag, "strict eager_input_streaming"),
            **_TOOL_USE,
        }
    },
    common=CACHE_HINTS,
)
ANTHROPIC_TOOLS = Usual(Each(Filled(_ANTHROPIC_TOOL, {"type": "custom"})), ([],))

# Ollama.

_OLLAMA_MESSAGE = Shape(
    {
        **same(Usual(text, ("",)), "role content thinking tool_name tool_call_id"),
        "images": Usual(Each(INLINE), ([],)),
        "tool_calls": _TOOL_CALLS,
        "name": drop,  # Ollama's own messages have no such field.
    }
)
OLLAMA_MESSAGES = Numbered(Each(_OLLAMA_MESSAGE), "tool_call_id", "tool_calls", ("id",))

# Reranking and scoring: texts, or vLLM's objects with media.

SCORED = Each(TextOr(Shape({"content": CHAT_CONTENT, "text": text})), lone=True)
