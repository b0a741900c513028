"""Where `serve` and `options` set the same thing, the result is as if only `serve` did."""

import json

import pytest

from trtllm_deploy.settings import load

BASE = {"hosts": '["a"]', "image": "registry/image:1", "model": "org/model"}
FRACTION, NO_REUSE = {"free_gpu_memory_fraction": 0.9}, {"enable_block_reuse": False}


@pytest.mark.parametrize(
    ("serve", "options", "left", "winner"),
    [
        ({"maxNumTokens": 4096}, {"max_num_tokens": 9}, {}, "serve.maxNumTokens"),
        ({"kvCacheFraction": 0.5}, {"kv_cache_config": FRACTION}, {}, "serve.kvCacheFraction"),
        (
            {"flags": {"kv_cache_dtype": "fp8"}},
            {"kv_cache_config": {"dtype": "auto"} | NO_REUSE},
            {"kv_cache_config": NO_REUSE},
            "serve.flags.kv_cache_dtype",
        ),
    ],
)
def test_serve_wins_with_a_note(serve, options, left, winner):
    both, one = (
        load(BASE | {"serve": json.dumps(serve), "options": json.dumps(each)}, [])
        for each in (options, left)
    )
    assert both.settings.entries == one.settings.entries
    assert both.notes[:-1] == one.notes
    assert both.notes[-1].startswith(f"{winner} wins over options.")
