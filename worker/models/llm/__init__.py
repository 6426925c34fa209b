"""The `llm` kind: a chat model in transformers."""
