"""Attention of one new token over a cache of keys and values."""

from ._api import decode_attention, merge_attention_states
from ._config import AttentionConfig

__all__ = ["AttentionConfig", "decode_attention", "merge_attention_states"]
