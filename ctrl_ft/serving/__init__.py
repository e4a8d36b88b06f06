"""The SavedModel and the HTTP server."""
