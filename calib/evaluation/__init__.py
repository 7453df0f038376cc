"""Predictions, metrics, threshold fitting, golden selection and the accuracy gate."""
