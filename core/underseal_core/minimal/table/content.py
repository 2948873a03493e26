"""What requests nest: messages, their parts and tools, in each API's own form.

Apps send a model's earlier answers back as the SDK gave them, so what the SDKs add to an answer for
their own use (`parsed`, `annotations`, `index`) is dropped, not refused.
"""

from underseal_core.minimal.table.grammars import schema
from underseal_core.minimal.table.rules import (
    ByType,
    Each,
    Either,
    Refuse,
    Rule,
    Shape,
    data,
    data_url,
    drop,
    file_name,
    flag,
    inline,
    text,
)

STORED = Refuse("it needs something stored, and this service stores nothing")
FETCHED = Refuse("nothing is fetched, so media must be inline")

# vLLM takes a part's `uuid` as the key of its media cache.
CACHE_HINTS: dict[str, Rule] = dict.fromkeys(
    ("cache_control", "prompt_cache_breakpoint", "uuid"), drop
)

_MEDIA = Either(Shape({"url": data_url, "detail": text}), string=data_url)
_AUDIO = Shape({"data": inline, "format": text})
_FILE: dict[str, Rule] = {
    "file_data": inline,
    "filename": file_name,
    "file_id": STORED,
    "file_url": FETCHED,
}
_FUNCTION: dict[str, Rule] = {
    "name": text,
    "description": text,
    "parameters": schema,
    "strict": flag,
}
_CUSTOM_TOOL: dict[str, Rule] = {"name": text, "description": text, "format": data}

# Chat Completions.

FUNCTION = Shape(_FUNCTION, verbatim=True)
CHAT_TOOL = ByType(
    {"function": {"function": FUNCTION}, "custom": {"custom": Shape(_CUSTOM_TOOL, verbatim=True)}},
    common=CACHE_HINTS,
    default="function",
    verbatim=True,
)
_CHAT_PART = ByType(
    {
        "text": {"text": text},
        "refusal": {"refusal": text},
        "thinking": {"thinking": text},
        "image_url": {"image_url": _MEDIA},
        "audio_url": {"audio_url": _MEDIA},
        "video_url": {"video_url": _MEDIA},
        "input_audio": {"input_audio": _AUDIO},
        "file": {"file": Shape(_FILE)},
    },
    # LangChain gives each part an id, which would link the requests of a conversation.
    common={**CACHE_HINTS, "id": drop, "index": drop},
)
CHAT_CONTENT = Either(Each(Either(_CHAT_PART)))
_CALLED = Shape({"name": text, "arguments": data, "parsed_arguments": drop, "index": drop})
_TOOL_CALL = Shape(
    {
        "id": text,
        "type": text,
        "function": _CALLED,
        "custom": Shape({"name": text, "input": text}),
        "index": drop,
    }
)
CHAT_MESSAGE = Shape(
    {
        "role": text,
        "content": CHAT_CONTENT,
        "name": text,
        "refusal": text,
        "reasoning": text,
        "reasoning_content": text,
        "tool_calls": Each(_TOOL_CALL),
        "tool_call_id": text,
        "function_call": _CALLED,
        "audio": STORED,
        "annotations": drop,
        "parsed": drop,
        "provider_specific_fields": drop,
        **CACHE_HINTS,
    },
    nullable=("content",),
)

# Responses.

_RESPONSE_CONTENT = Either(
    Each(
        ByType(
            {
                "input_text": {"text": text},
                "output_text": {
                    "text": text,
                    "annotations": data,
                    "logprobs": drop,
                    "parsed": drop,
                },
                "refusal": {"refusal": text},
                "reasoning_text": {"text": text},
                "summary_text": {"text": text},
                "input_image": {"image_url": data_url, "detail": text, "file_id": STORED},
                "input_audio": {"input_audio": _AUDIO},
                "input_file": {**_FILE, "detail": text},
            },
            common=CACHE_HINTS,
        )
    )
)
_CALL: dict[str, Rule] = {"call_id": text, "name": text, "namespace": text, "caller": drop}
RESPONSE_ITEM = ByType(
    {
        "message": {"role": text, "content": _RESPONSE_CONTENT, "phase": text},
        "reasoning": {
            "summary": _RESPONSE_CONTENT,
            "content": _RESPONSE_CONTENT,
            "encrypted_content": text,
        },
        "function_call": {**_CALL, "arguments": text, "parsed_arguments": drop},
        "function_call_output": {**_CALL, "output": _RESPONSE_CONTENT},
        "custom_tool_call": {**_CALL, "input": text},
        "custom_tool_call_output": {**_CALL, "output": _RESPONSE_CONTENT},
    },
    common={"id": text, "status": text},
    default="message",
)
_TOOL_USE: dict[str, Rule] = {
    "defer_loading": flag,
    "allowed_callers": Refuse("only the model itself can call a tool", harmless=(["direct"],)),
}
_APP_TOOLS: dict[str, dict[str, Rule]] = {
    "function": {**_FUNCTION, **_TOOL_USE, "output_schema": data},
    "custom": {**_CUSTOM_TOOL, **_TOOL_USE},
}
RESPONSE_TOOL = ByType(
    {
        **_APP_TOOLS,
        "namespace": {
            "name": text,
            "description": text,
            "tools": Each(ByType(_APP_TOOLS, verbatim=True)),
        },
    },
    verbatim=True,
)

# Messages.

_TEXT_BLOCK: dict[str, Rule] = {"text": text, "citations": data, "parsed_output": drop}
_BASE64_SOURCE: dict[str, Rule] = {"media_type": text, "data": inline}
_IMAGE_BLOCK: dict[str, Rule] = {
    "source": ByType({"base64": _BASE64_SOURCE}, code="media_not_inline")
}


def _blocks(kinds: dict[str, dict[str, Rule]]) -> Rule:
    return Either(Each(ByType(kinds, common=CACHE_HINTS)))


TEXT_BLOCKS = _blocks({"text": _TEXT_BLOCK})
_DOCUMENT_SOURCE = ByType(
    {
        "base64": _BASE64_SOURCE,
        "text": {"media_type": text, "data": text},
        "content": {"content": _blocks({"text": _TEXT_BLOCK, "image": _IMAGE_BLOCK})},
    },
    code="media_not_inline",
)
_RESULT_BLOCKS: dict[str, dict[str, Rule]] = {
    "text": _TEXT_BLOCK,
    "image": _IMAGE_BLOCK,
    "document": {"source": _DOCUMENT_SOURCE, "title": text, "context": text, "citations": data},
    "search_result": {"source": text, "title": text, "content": TEXT_BLOCKS, "citations": data},
    "tool_reference": {"tool_name": text},
}
ANTHROPIC_MESSAGE = Shape(
    {
        "role": text,
        "content": _blocks(
            {
                **_RESULT_BLOCKS,
                "thinking": {"thinking": text, "signature": text},
                "redacted_thinking": {"data": text},
                "tool_use": {"id": text, "name": text, "input": data, "caller": drop},
                "tool_result": {
                    "tool_use_id": text,
                    "content": _blocks(_RESULT_BLOCKS),
                    "is_error": flag,
                },
            }
        ),
    }
)
ANTHROPIC_TOOL = ByType(
    {
        "custom": {
            "name": text,
            "description": text,
            "input_schema": schema,
            "input_examples": data,
            "strict": flag,
            "eager_input_streaming": flag,
            **_TOOL_USE,
        }
    },
    common=CACHE_HINTS,
    default="custom",
    verbatim=True,
)

# Ollama.

OLLAMA_MESSAGE = Shape(
    {
        "role": text,
        "content": text,
        "thinking": text,
        "images": Each(inline),
        "tool_calls": Each(_TOOL_CALL),
        "tool_name": text,
        "tool_call_id": text,
        "name": text,
    }
)

# Reranking and scoring: texts, or vLLM's objects with media.

SCORED = Either(Shape({"content": CHAT_CONTENT, "text": text}))
