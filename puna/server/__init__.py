"""Requests in OpenAI's form, answered over HTTP or from a file."""
