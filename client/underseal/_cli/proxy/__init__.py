"""A local endpoint that gives any OpenAI, Anthropic or Ollama client the sealed path."""
