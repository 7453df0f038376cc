"""Lot reports and CSV export."""
