"""Fast paths. Each captures or compiles model.py as written; none holds a copy of its logic."""
