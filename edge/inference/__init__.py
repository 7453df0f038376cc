"""The inspector, the model runner, variant selection, golden validation and drift."""
