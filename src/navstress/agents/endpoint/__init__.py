"""The `openai` agent: a vision-language model behind an OpenAI-compatible chat endpoint."""
