"""The review UI. It runs in its own process, and shares only the records with the runtime."""
