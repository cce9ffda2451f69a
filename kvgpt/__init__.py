"""kvgpt: a readable GPT that shows what KV heads cost and buy."""

from pathlib import Path

__version__ = "0.4.0"

# A wheel carries model.py, train.py, generate.py and configs/ inside this package. In a clone
# they sit one folder up, where an edit takes effect at once.
ROOT = Path(__file__).parent
if not (ROOT / "model.py").exists():
    ROOT = ROOT.parent
    __path__.append(str(ROOT))
