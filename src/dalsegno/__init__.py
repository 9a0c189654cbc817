"""LLM agent pipelines that expect to fail."""
