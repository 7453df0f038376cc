"""INT8 planning, calibration, equalization, mixed-precision search and Q/DQ insertion."""
