"""Ask the hub about a model: once directly, to see that it nags, and once through normlib."""

import sys

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import _http

from normlib.lab import checkpoints

if __name__ == "__main__":
    get_hf_file_metadata(hf_hub_url(checkpoints.MODELS[0], "config.json"))
    _http._WARNED_TOPICS.clear()  # the client prints each notice only once
    print("now normlib", file=sys.stderr)
    print(checkpoints.unavailable(checkpoints.MODELS[0]))
