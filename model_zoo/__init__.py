"""Real models, run through the converter and compared with known answers."""
