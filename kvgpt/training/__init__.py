"""What train.py's loop stands on: its set-up, optimiser, processes and records."""
