"""The server's own limits on a request, where they are tighter than the engine's."""

from seamline.values import Integer

CHOICES = Integer(1, 128)  # `n`, as at OpenAI
TOP_LOGPROBS = Integer(0, 128)
