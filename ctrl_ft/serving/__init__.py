"""The HTTP server: OpenAI's API, attribution and the playground."""
