"""Attention variants, one to a file. Importing this adds them to VARIANTS in model.py."""

from kvgpt.model import VARIANTS
from kvgpt.variants.delta import DeltaAttention
from kvgpt.variants.shared import SharedAttention
from kvgpt.variants.sinks import SinkAttention
from kvgpt.variants.softcap import SoftcapAttention

# A class that model.py lists under one of these names is its reader's own, and stays.
VARIANTS.setdefault("sinks", SinkAttention)
VARIANTS.setdefault("shared", SharedAttention)
VARIANTS.setdefault("delta", DeltaAttention)
VARIANTS.setdefault("softcap", SoftcapAttention)
