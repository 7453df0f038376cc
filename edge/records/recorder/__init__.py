"""The station's write path: batch, writer, thread and status file."""
