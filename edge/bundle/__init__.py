"""The bundle's manifest, reader, writer and versioned store."""
