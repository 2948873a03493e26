// Written by `make typescript-rules` from the Python source. Do not edit.
export const FIELD = "underseal-cache";
export const PATH = "/cache";
export const IDLE = 600;
export const HANDLE_SIZE = 32;
export const KEPT = {"llama.cpp": ["/v1/chat/completions", "/v1/responses"], vllm: ["/v1/chat/completions", "/v1/responses", "/v1/messages"]} as const;
export const TURNS = {"/v1/chat/completions": "messages", "/v1/responses": "input", "/v1/messages": "messages"} as const;
export const PREAMBLE = ["system", "instructions", "tools", "functions", "documents"] as const;
export const CALLERS = [["user"], ["safety_identifier"], ["prompt_cache_key"], ["metadata", "user_id"]] as const;
export const MAX_LEASES = 1024;
export const CLOSING = 3.0;
export const LONGEST_REPLY = 65536;
