"""Streaming heads. To add one, write a subclass of `Head` in this folder and list it here."""

from probe_monitor.training.heads.attention import AttentionHead
from probe_monitor.training.heads.base import Head
from probe_monitor.training.heads.linear import LinearHead

HEADS: dict[str, type[Head]] = {"linear": LinearHead, "attention": AttentionHead}
